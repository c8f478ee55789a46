name: investigate
description: Answers a question about the project, and changes nothing.
inputs:
  brief: what to find out
steps:
  - type: step
    id: investigate
    agent: wf-planner
    prompt: |
      Investigate the following in this project. You can read files and run commands, but not change the project.

      {{brief}}

      Your last message is the report. Give the answer first, then the evidence with files and lines, then what
      you could not establish.
