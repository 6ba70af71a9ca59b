//! `data.template`: a prompt written from several fields of a row, in Jinja.

use anyhow::Result;
use minijinja::syntax::SyntaxConfig;
use minijinja::{Environment, UndefinedBehavior, Value};

use super::cell::Cell;
use crate::error::bad_input;

const NAME: &str = "data.template";

pub struct Template {
    environment: Environment<'static>,
    /// The fields that it reads, sorted.
    pub fields: Vec<String>,
}

impl Template {
    pub fn new(source: &str) -> Result<Self> {
        let mut environment = Environment::new();
        // A misspelt field must fail, not leave a hole in every prompt. `{% if hint %}` may still ask.
        environment.set_undefined_behavior(UndefinedBehavior::SemiStrict);
        environment.set_syntax(SyntaxConfig::builder().keep_trailing_newline(true).build()?);
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_template_owned(NAME, source.to_owned()).map_err(|error| bad_input!("{NAME}: {error}"))?;

        let mut fields: Vec<String> = environment.get_template(NAME)?.undeclared_variables(false).into_iter().collect();
        fields.retain(|field| environment.globals().all(|(global, _)| global != field));
        fields.sort();
        if fields.is_empty() {
            return Err(bad_input!(
                "{NAME} reads no field, so all prompts would be the same; write {{{{ question }}}}"
            ));
        }
        Ok(Self { environment, fields })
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
        let rendered =
            self.environment.get_template(NAME).and_then(|template| template.render(Value::from_pairs(filled)));
        rendered.map_err(|error| match empty.as_slice() {
            [] => format!("{NAME} fails: {error}"),
            _ => format!("{NAME} fails, with nothing in `{}`: {error}", empty.join("`, `")),
        })
    }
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
