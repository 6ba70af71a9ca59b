//! Chat templates, rendered as transformers renders them.

use std::path::PathBuf;
use std::sync::LazyLock;

use anyhow::Result;
use minijinja::syntax::SyntaxConfig;
use minijinja::{Environment, Error, ErrorKind, Value};
use regex::{Captures, Regex};
use serde_json::Value as Json;

use super::message::Message;
use super::tojson::{from_json, tojson};
use crate::error::bad_input;

const NAME: &str = "chat_template";

/// All that a template is given beside the messages.
#[derive(Clone, Copy, Default)]
pub struct ChatOptions<'tools> {
    /// JSON schemas, as in OpenAI's `tools`.
    pub tools: &'tools [Json],
    pub thinking: Option<bool>,
    /// Ends the text where the assistant answers.
    pub add_generation_prompt: bool,
}

impl<'tools> ChatOptions<'tools> {
    pub fn prompt(tools: &'tools [Json], thinking: Option<bool>) -> Self {
        Self { tools, thinking, add_generation_prompt: true }
    }
}

pub struct ChatTemplate {
    pub source: String,
    file: PathBuf,
    /// The variable that turns thinking on or off.
    thinking_switch: &'static str,
    /// A template that does not compile matters only to those who render it.
    compiled: Result<Environment<'static>, Error>,
}

impl ChatTemplate {
    /// `special_tokens` become variables, such as `bos_token`.
    pub fn new(source: String, file: PathBuf, special_tokens: &[(&'static str, String)]) -> Self {
        // Granite 3 has the second name. Templates with the first may use the second for something else.
        let thinking_switch = if source.contains("enable_thinking") { "enable_thinking" } else { "thinking" };
        Self { compiled: compile(&source, special_tokens), source, file, thinking_switch }
    }

    /// What the template writes after the assistant's last message. `None` if it cannot write such a message.
    pub fn after_answer(&self) -> Option<String> {
        const ANSWER: &str = "The made-up answer";
        let exchange = [Message::new("user", "A made-up question"), Message::new("assistant", ANSWER)];
        let text = self.render(&exchange, ChatOptions::default()).ok()?;
        Some(text.rsplit_once(ANSWER)?.1.to_owned())
    }

    pub fn render(&self, messages: &[Message], options: ChatOptions<'_>) -> Result<String> {
        let ChatOptions { tools, thinking, add_generation_prompt } = options;
        let fault = |error: &Error| {
            let (file, cause) = (self.file.display(), error.to_string());
            bad_input!("{file}: the chat template fails: {cause:?}; `data.chat = false` sends prompts without it")
        };
        let messages = from_json(&serde_json::to_value(messages)?);
        let mut variables = vec![("messages", messages), ("add_generation_prompt", add_generation_prompt.into())];
        variables.extend(thinking.map(|thinking| (self.thinking_switch, thinking.into())));
        variables.extend((!tools.is_empty()).then(|| ("tools", tools.iter().map(from_json).collect())));
        let template = self.compiled.as_ref().map_err(fault)?.get_template(NAME)?;
        template.render(Value::from_pairs(variables)).map_err(|error| fault(&error))
    }
}

fn compile(source: &str, special_tokens: &[(&'static str, String)]) -> Result<Environment<'static>, Error> {
    // `{% generation %}` marks the assistant's text for supervised training, and renders its body as it is.
    static GENERATION: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})").expect("a valid pattern"));
    let source = source.replace("\r\n", "\n");
    let source = GENERATION.replace_all(&source, |tag: &Captures<'_>| {
        format!("{}{}{}", &tag[1], if tag.get(2).is_some() { "endif" } else { "if true" }, &tag[3])
    });
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_filter("tojson", tojson);
    environment.add_test("iterable", |value: &Value| !value.is_none() && minijinja::tests::is_iterable(value));
    environment.add_function("strftime_now", format_fixed_date);
    environment.add_function("raise_exception", |message: String| -> Result<String, Error> {
        Err(Error::new(ErrorKind::InvalidOperation, message))
    });
    environment.add_global("tools", ());
    environment.add_global("documents", ());
    for (name, token) in special_tokens {
        environment.add_global(*name, token.as_str());
    }
    environment.add_template_owned(NAME, source.into_owned())?;
    Ok(environment)
}

/// Today's date would change a run's prompts when it resumes, so it is always the day that Llama 3 falls back to.
fn format_fixed_date(format: &str) -> Result<String, Error> {
    let fields = [("%d", "26"), ("%m", "07"), ("%b", "Jul"), ("%B", "July"), ("%Y", "2024"), ("%A", "Friday")];
    let date = fields.iter().fold(format.to_owned(), |text, (field, value)| text.replace(field, value));
    if date.contains('%') {
        return Err(Error::new(ErrorKind::InvalidOperation, format!("the date format {format} is not supported")));
    }
    Ok(date)
}
