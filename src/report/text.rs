//! The report for a terminal.

use super::advice;
use super::answers::{self, Group};
use super::history::History;
use super::tables::{self, Table};
use crate::console::ending;

const COLUMN_GAP: usize = 2;
const RUN_GAP: &str = "     ";
const ADVICE_WIDTH: usize = 100;
const WRONG_PROBLEMS_SHOWN: usize = 3;

pub fn render(runs: &[History]) -> String {
    let tables = tables::all(runs);
    let lines: Vec<Vec<_>> = tables.iter().map(|table| table_lines(table, runs)).collect();
    let label_width = lines.iter().flatten().map(|(label, _)| width(label)).max().unwrap_or(0);
    let run_widths: Vec<usize> = (0..runs.len())
        .map(|run| lines.iter().flatten().map(|(_, cells)| width(&cells[run])).max().unwrap_or(0))
        .collect();
    let mut paragraphs = Vec::new();
    for lines in &lines {
        let lines = lines.iter().map(|(label, cells)| {
            let cells = cells.iter().zip(&run_widths).map(|(cell, width)| format!("{RUN_GAP}{cell:>width$}"));
            format!("{label:label_width$}{}", cells.collect::<String>()).trim_end().to_owned()
        });
        paragraphs.push(lines.collect::<Vec<_>>().join("\n"));
    }
    for run in runs {
        let Some(wrong) = answers::wrong(run, WRONG_PROBLEMS_SHOWN) else { continue };
        let name = if runs.len() > 1 { format!(" of {}", run.name) } else { String::new() };
        let excerpts: String = wrong.groups.iter().map(excerpt).collect();
        paragraphs.push(format!("Wrong answers{name}: {}{excerpts}", wrong.title));
    }
    for run in runs.iter().filter(|run| !run.steps.is_empty()) {
        let title = if runs.len() > 1 { format!("Advice for {}", run.name) } else { "Advice".into() };
        let items = advice::for_run(run).into_iter().map(|item| bullet(&format!("{} {}", item.finding, item.cure)));
        let items: String = items.collect();
        paragraphs.push(title + if items.is_empty() { "\n  Nothing stands out." } else { &items });
    }
    paragraphs.join("\n\n")
}

/// The ends of a prompt, its reference and its first answer, on a line each.
fn excerpt(group: &Group) -> String {
    let one_line = |text: &str, length| ending(&text.split_whitespace().collect::<Vec<_>>().join(" "), length);
    let line = |label: &str, text: &str, length| format!("\n    {label:11}{}", one_line(text, length));
    let answer = &group.answers[0];
    format!(
        "\n  {}{}{}{}",
        one_line(group.place.as_deref().unwrap_or_default(), 80),
        line("prompt", &group.prompt, 180),
        group.reference.as_ref().map_or(String::new(), |reference| line("reference", reference, 80)),
        line(if answer.truncated { "truncated" } else { "answer" }, &answer.text, 180),
    )
}

fn width(text: &str) -> usize {
    text.chars().count()
}

/// Each line's label, and each run's cells as one text. Columns have one width in all tables of as many columns.
fn table_lines(table: &Table, runs: &[History]) -> Vec<(String, Vec<String>)> {
    let cells = table.rows.iter().flat_map(|row| row.runs.iter().flatten());
    let column_width = if table.columns.len() == 1 { 0 } else { cells.map(|cell| width(cell)).fold(8, usize::max) };
    let join = |cells: &[String]| {
        cells.iter().map(|cell| format!("{cell:>column_width$}")).collect::<Vec<_>>().join(&" ".repeat(COLUMN_GAP))
    };
    let headings = runs.iter().map(|run| match table.columns {
        [_] => run.name.clone(),
        columns => join(&columns.iter().map(ToString::to_string).collect::<Vec<_>>()),
    });
    let rows =
        table.rows.iter().map(|row| (format!("  {}", row.label), row.runs.iter().map(|run| join(run)).collect()));
    [(table.title.to_owned(), headings.collect())].into_iter().chain(rows).collect()
}

fn bullet(text: &str) -> String {
    let mut lines = vec![String::from("\n  -")];
    for word in text.split(' ') {
        match lines.last_mut() {
            Some(line) if width(line) + width(word) <= ADVICE_WIDTH => *line += &format!(" {word}"),
            _ => lines.push(format!("\n    {word}")),
        }
    }
    lines.concat()
}
