//! `data.template`: a prompt written from several fields of a row, in Jinja.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use anyhow::Result;
use minijinja::syntax::SyntaxConfig;
use minijinja::{Environment, UndefinedBehavior, Value};
use regex::Regex;

use super::cell::Cell;
use crate::error::bad_input;

const NAME: &str = "data.template";
static SLICE: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"\[[^\[\]{}]*:[^\[\]{}]*\]").expect("the pattern is valid"));

pub struct Template {
    environment: Environment<'static>,
    /// The fields that it reads, sorted.
    pub fields: Vec<String>,
    /// Those that it only slices. A slice of nothing would print as `[]`.
    only_sliced: Vec<String>,
}

impl Template {
    pub fn new(source: &str) -> Result<Self> {
        let mut environment = Environment::new();
        // A misspelt field must fail, not leave a hole in every prompt. `{% if hint %}` may still ask.
        environment.set_undefined_behavior(UndefinedBehavior::SemiStrict);
        environment.set_syntax(SyntaxConfig::builder().keep_trailing_newline(true).build()?);
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_template_owned(NAME, source.to_owned()).map_err(|error| bad_input!("{NAME}: {error}"))?;

        // minijinja does not look for names before a slice, but does before an index.
        let named = variables(&environment, source);
        let indexed = variables(&environment, &SLICE.replace_all(source, "[0]"));
        let only_sliced = indexed.difference(&named).cloned().collect();
        let fields: Vec<String> = named.union(&indexed).cloned().collect();
        if fields.is_empty() {
            return Err(bad_input!(
                "{NAME} reads no field, so all prompts would be the same; write {{{{ question }}}}"
            ));
        }
        Ok(Self { environment, fields, only_sliced })
    }

    pub fn render(&self, row: &Cell) -> Result<String, String> {
        let (mut filled, mut empty) = (Vec::new(), Vec::new());
        for field in &self.fields {
            match row.field(field)? {
                None | Some(Cell::Null) => empty.push(field.as_str()),
                Some(Cell::Text(text)) if text.is_empty() => empty.push(field.as_str()),
                Some(cell) => filled.push((field.as_str(), value(cell))),
            }
        }
        if let Some(field) = self.only_sliced.iter().find(|field| empty.contains(&field.as_str())) {
            return Err(format!("{NAME} fails, with nothing in `{field}`"));
        }
        let rendered =
            self.environment.get_template(NAME).and_then(|template| template.render(Value::from_pairs(filled)));
        rendered.map_err(|error| match empty.as_slice() {
            [] => format!("{NAME} fails: {error}"),
            _ => format!("{NAME} fails, with nothing in `{}`: {error}", empty.join("`, `")),
        })
    }
}

/// The names that `source` reads from outside. None if it is no template.
fn variables(environment: &Environment<'_>, source: &str) -> BTreeSet<String> {
    let names = environment.template_from_str(source).map(|template| template.undeclared_variables(false));
    let is_field = |name: &String| environment.globals().all(|(global, _)| global != name);
    names.unwrap_or_default().into_iter().filter(is_field).collect()
}

fn value(cell: &Cell) -> Value {
    match cell {
        Cell::Null => Value::from(()),
        Cell::Bool(flag) => Value::from(*flag),
        // A number that would print differently from the file stays text.
        Cell::Number(digits) => match (digits.parse::<i128>(), digits.parse::<f64>()) {
            (Ok(integer), _) => Value::from(integer),
            (_, Ok(float)) if Value::from(float).to_string() == *digits => Value::from(float),
            _ => Value::from(digits),
        },
        Cell::Text(text) => Value::from(text),
        Cell::List(items) => items.iter().map(value).collect(),
        Cell::Record(members) => Value::from_pairs(members.iter().map(|(name, cell)| (name.as_str(), value(cell)))),
    }
}
