name: plan-and-implement
description: Plans a change with the project read-only, then makes it.
inputs:
  task: the change to make
steps:
  - type: step
    id: plan
    agent: wf-planner
    prompt: |
      Plan the following task. You can read files and run commands, but not change the project.

      {{task}}

      Your last message is the plan, and all that the implementer will see of your work. Name the files to change,
      the change to each, and how to check the result.
  - type: step
    id: implement
    agent: wf-coder
    prompt: |
      Implement the following task.

      {{task}}

      Follow this plan, unless the code shows it to be wrong:

      {{plan.output}}

      Check your work. In your last message say what you changed, and what the checks showed.
