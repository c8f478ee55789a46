//! Checks that each name in a template stands for something by the time its step starts.

use std::collections::BTreeSet;

use box_core::LoadError;

use crate::recipe::{Kind, Node, Recipe};
use crate::template::{Name, Template};

type Scope = BTreeSet<Name>;

pub(crate) fn check(recipe: &Recipe) -> Result<(), LoadError> {
    let mut scope = recipe.inputs.iter().map(|input| Name::Input(input.name.clone())).collect();
    visit(recipe, &recipe.root, &mut scope)
}

fn outputs(node: &Node) -> impl Iterator<Item = Name> {
    node.family().into_iter().map(|node| Name::Output(node.id.clone()))
}

fn visit(recipe: &Recipe, node: &Node, scope: &mut Scope) -> Result<(), LoadError> {
    match &node.kind {
        Kind::Step(step) => {
            for (name, path) in &step.artifacts {
                resolve(recipe, path, scope)?;
                scope.insert(Name::Artifact(name.clone()));
            }
            resolve(recipe, &step.prompt, scope)?;
        }
        Kind::Sequence(steps, repeat) => {
            // A round can look back at the one before it.
            if repeat.is_some() {
                scope.extend(steps.iter().flat_map(outputs).chain([Name::Previous]));
            }
            steps.iter().try_for_each(|step| visit(recipe, step, scope))?;
        }
        Kind::Parallel(branches, _) => {
            let before = scope.clone();
            for branch in branches {
                let mut own = before.clone();
                // Which round's output another branch has at that moment would be a race.
                let others = branches.iter().filter(|other| other.id != branch.id);
                others.flat_map(outputs).for_each(|name| _ = own.remove(&name));
                visit(recipe, branch, &mut own)?;
                scope.extend(own);
            }
        }
    }
    scope.extend([Name::Output(node.id.clone()), Name::Previous]);
    Ok(())
}

fn resolve(recipe: &Recipe, template: &Template, scope: &Scope) -> Result<(), LoadError> {
    let Some(name) = template.names().find(|name| !scope.contains(name)) else { return Ok(()) };
    let (written, cause, fix) = match name {
        Name::Input(name) => (name.clone(), "is not a declared input", "add it to `inputs`"),
        Name::Previous => ("previous.output".into(), "has no node before it", "remove it"),
        Name::Output(id) if outputs(&recipe.root).any(|own| own == *name) => {
            (format!("{id}.output"), "is of a node that has not finished by then", "move this step after it")
        }
        Name::Output(id) => (format!("{id}.output"), "names no node", "use the `id` of an earlier one"),
        Name::Artifact(name) => (
            format!("artifacts.{name}"),
            "is declared by no step before it",
            "add it to that step's `artifacts`",
        ),
    };
    // A prompt can be long, so the place is the name's own where that is spelled plainly.
    let written = format!("{{{{{written}}}}}");
    let at = template.at + recipe.file.text[template.at..].find(&written).unwrap_or(0);
    Err(recipe.file.error(at, format!("`{written}` {cause}"), fix))
}

#[cfg(test)]
mod tests {
    use crate::recipe::tests::{assert_refused, group, recipe, step};

    #[test]
    fn a_workflow_step_names_only_what_comes_before_it() {
        let pair = |prompt| [step("a", prompt), step("b", "")];
        for (prompt, error) in [
            ("x {{tusk}}", "2:50: `{{tusk}}` is not a declared input"),
            ("{{previous.output}}", "has no node before it"),
            ("{{b.output}}", "has not finished by then"),
            ("{{a.output}}", "has not finished by then"),
            ("{{c.output}}", "names no node"),
            ("{{artifacts.plan}}", "is declared by no step before it"),
        ] {
            assert_refused(recipe(&pair(prompt)), error);
        }
        let repeated = |nodes: &[String]| recipe(&[group("repeat", "r", "maxIterations: 2", nodes)]);
        assert!(repeated(&pair("{{task}} {{b.output}} {{previous.output}}")).is_ok());
        let fork = |prompt| group("parallel", "p", "", &[step("a", ""), step("b", prompt)]);
        assert_refused(recipe(&[fork("{{previous.output}}")]), "has no node before it");
        assert_refused(repeated(&[fork("{{a.output}}")]), "has not finished by then");
        assert!(recipe(&[fork(""), step("c", "{{a.output}} {{b.output}} {{p.output}}")]).is_ok());
    }
}
