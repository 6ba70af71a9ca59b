//! Prompts that stand more than once, in one file or in two.

use std::collections::HashSet;

use super::problem::Problem;

fn prompts(problems: &[Problem]) -> HashSet<&str> {
    problems.iter().map(|problem| problem.prompt.as_str()).collect()
}

pub fn repeat_warning(source: &str, problems: &[Problem]) -> Option<String> {
    let (rows, distinct) = (problems.len(), prompts(problems).len());
    (distinct < rows).then(|| {
        format!(
            "{source}: {} of {rows} rows repeat an earlier prompt, so there are only {distinct} different ones. \
             Every copy is used",
            rows - distinct
        )
    })
}

pub fn overlap_warning(train: &[Problem], eval: &[Problem]) -> Option<String> {
    let trained_on = prompts(train);
    let shared = eval.iter().filter(|problem| trained_on.contains(problem.prompt.as_str())).count();
    (shared > 0).then(|| {
        format!(
            "{shared} of the {} evaluated prompts are also in data.train, so accuracy will overstate what was learned",
            eval.len()
        )
    })
}
