//! From one row to one problem.

use std::borrow::Cow;

use anyhow::Result;

use super::answer::{Answer, AnswerReader};
use super::cell::Cell;
use super::demonstration::Supervision;
use super::fields::{self, Field};
use super::load::{Loader, RowRules};
use super::messages::{self, Conversation, has_usual_role, is_reply};
use super::problem::Problem;
use super::prompt::{Prompt, Renderer};
use super::row::{Format, Row};
use super::settings::{Prefill, Split};
use super::source::DataFile;
use super::template::Template;
use crate::console::excerpt;
use crate::error::bad_input;
use crate::model::{ChatOptions, Message, Tokenizer};

enum PromptSource<'settings> {
    Field(&'settings str),
    Template(Box<Template>),
    /// The row has none, and an agent writes it.
    Agent,
}

/// Makes problems of one file's rows.
pub struct RowReader<'run> {
    loader: &'run Loader<'run>,
    /// Set where the rows become demonstrations, which need no reference answer.
    supervision: Option<&'run Supervision<'run>>,
    prompt: PromptSource<'run>,
    completion_field: Option<&'run str>,
    /// `None` where no answer is needed, and the file has none or its rows become demonstrations.
    answers: Option<AnswerReader<'run>>,
    source_field: Option<&'run str>,
    format: Format,
    entry: usize,
    entry_name: Option<String>,
}

impl<'run> RowReader<'run> {
    pub fn new(loader: &'run Loader<'run>, split: Split, file: &DataFile) -> Result<Self> {
        let (settings, rows) = (loader.settings, &file.rows);
        let named = |fault: String| bad_input!("{}: {fault}", file.name);
        let locate = |field: Field<'run>, is_needed: bool| match field.locate(rows) {
            Err(fault) if is_needed || field.chosen => Err(named(fault)),
            found => Ok(found.ok()),
        };
        let supervision = loader.supervision.filter(|_| split == Split::Train);
        let completion_field = match supervision {
            Some(supervision) => locate(Field::completion(supervision.completion_field), false)?,
            None => None,
        };

        let prompt = match settings.template.as_deref().map(Template::new).transpose()? {
            Some(template) => match template.render(&rows[0].cells) {
                Err(fault) if rows.iter().all(|row| template.render(&row.cells).is_err()) => {
                    return Err(named(format!("{fault}. {}", fields::list_columns(rows))));
                }
                _ => PromptSource::Template(Box::new(template)),
            },
            None => {
                let field = if loader.supervision.is_some() && completion_field.is_none() {
                    Field::conversation(settings)
                } else {
                    Field::prompt(settings)
                };
                locate(field, !loader.needs.own_prompt)?.map_or(PromptSource::Agent, PromptSource::Field)
            }
        };
        if supervision.is_some()
            && completion_field.is_none()
            && !rows.iter().any(|row| prompt.holds_messages(&row.cells))
        {
            return Err(named(format!(
                "[sft] needs replies to learn from: a list of `messages`, or a `completion`. {} Set \
                 sft.completion_field to the one with the replies",
                fields::list_columns(rows)
            )));
        }
        let answer_field = match supervision {
            Some(_) => None,
            None => locate(Field::answer(settings), loader.needs.reference.is_some())?,
        };
        let answers = answer_field.map(|field| AnswerReader {
            field,
            format: file.format,
            row_rules: loader.row_rules,
            check: loader.needs.reference,
        });
        let source_field = Field::source(settings).locate(rows).ok();
        Ok(Self {
            loader,
            supervision,
            prompt,
            completion_field,
            answers,
            source_field,
            format: file.format,
            entry: file.entry,
            entry_name: file.source.clone(),
        })
    }

    /// `None` if it is too long.
    pub fn problem(&self, row: &Cell, number: usize) -> Result<Option<Problem>, String> {
        let problem = match self.supervision {
            Some(supervision) => self.problem_to_imitate(row, supervision)?,
            None => self.problem_to_answer(row)?,
        };
        let fitting = problem.filter(|problem| problem.prompt_ids.len() <= self.loader.settings.max_prompt_tokens);
        Ok(fitting.map(|problem| Problem {
            number,
            entry: self.entry,
            source: self.source(row).or_else(|| self.entry_name.clone()),
            row: self.loader.needs.row.then(|| row.to_json()),
            ..problem
        }))
    }

    fn problem_to_answer(&self, row: &Cell) -> Result<Option<Problem>, String> {
        let Loader { settings, tokenizer, needs, .. } = self.loader;
        let mut conversation = self.conversation(row)?;
        if self.loader.supervision.is_some() && settings.prefill != Some(Prefill::LastMessage(true)) {
            // A warm start's evaluation rows may have the form of its training rows.
            conversation.messages.pop_if(|last| is_reply(last));
        }
        let answer = match &self.answers {
            Some(answers) => answers.read(row)?,
            None => Answer::default(),
        };

        let Prompt { text: prompt, prefill } = if needs.own_prompt {
            // It is only a start, and may be empty.
            let text = tokenizer.render_chat(&conversation.messages, ChatOptions::prompt(&[], settings.thinking));
            Prompt { text: text.map_err(|error| format!("{error:#}"))?, prefill: String::new() }
        } else {
            self.renderer().prompt(&conversation)?
        };
        if prompt.len() / Tokenizer::MAX_BYTES_PER_TOKEN > settings.max_prompt_tokens {
            return Ok(None);
        }
        // A chat template writes its own start token.
        let prompt_ids =
            tokenizer.encode(&prompt, !self.renderer().uses_chat()).map_err(|error| format!("{error:#}"))?;
        if prompt_ids.is_empty() {
            return Err("the prompt has no tokens".to_owned());
        }
        // A reply that has begun is the prefill.
        conversation.messages.pop_if(|last| is_reply(last));
        let messages = if needs.row { conversation.messages } else { Vec::new() };
        let is_conversation = self.prompt.holds_messages(row);
        Ok(Some(Problem {
            prompt,
            prefill,
            prompt_ids,
            answer: answer.text,
            accepted: answer.accepted,
            messages,
            is_conversation,
            ..Problem::default()
        }))
    }

    /// The row's conversation with its completion, and the number of the first message that may be learned.
    fn with_completion(&self, row: &Cell) -> Result<(Conversation, usize), String> {
        let mut conversation = self.conversation(row)?;
        let Some(name) = self.completion_field else { return Ok((conversation, 0)) };
        let cell = row.field(name)?.filter(|cell| !cell.is_blank());
        let cell = cell.ok_or_else(|| format!("it has nothing in `{name}`"))?;
        // Beside a completion, the assistant's messages in the prompt are only context.
        let first = conversation.messages.len();
        conversation.messages.extend(messages::from_cell(&self.unpadded(cell), "assistant", "the completion")?);
        Ok((conversation, first))
    }

    fn problem_to_imitate(&self, row: &Cell, supervision: &Supervision<'_>) -> Result<Option<Problem>, String> {
        let (conversation, first) = self.with_completion(row)?;
        let scripts = supervision.scripts(self.renderer(), &conversation, first)?;
        let mut demonstration = Vec::new();
        for script in &scripts {
            if script.text.len() / Tokenizer::MAX_BYTES_PER_TOKEN > supervision.max_tokens {
                return Ok(None);
            }
            let transcript = script.transcript(self.renderer())?;
            if transcript.prompt.len() + transcript.sequence.tokens.len() > supervision.max_tokens {
                return Ok(None);
            }
            demonstration.push(transcript);
        }
        let (prompt, prompt_ids) = (scripts[0].prompt().to_owned(), demonstration[0].prompt.clone());
        Ok(Some(Problem { prompt, prompt_ids, demonstration, ..Problem::default() }))
    }

    /// What has no effect on the prompts, judged by the first row and by the first with a role that is unusual.
    pub fn warnings(&self, rows: &[Row]) -> Vec<String> {
        let has_unusual_role = |row: &&Row| {
            let is_unusual = |(conversation, _): (Conversation, _)| !conversation.messages.iter().all(has_usual_role);
            self.prompt.holds_messages(&row.cells) && self.with_completion(&row.cells).is_ok_and(is_unusual)
        };
        let judged = [&rows[0]].into_iter().chain(rows.iter().find(has_unusual_role));
        judged
            .flat_map(|row| self.warnings_of(&row.cells))
            .chain(self.unread_tools(rows))
            .chain(unread_template_options(rows))
            .collect()
    }

    fn unread_tools(&self, rows: &[Row]) -> Option<String> {
        let Loader { needs, row_rules, .. } = self.loader;
        // An agent that writes its own prompts is given the column.
        if needs.own_prompt || *row_rules == RowRules::Version1 {
            return None;
        }
        let cell = first_filled(rows, "tools")?;
        if needs.own_tools {
            return Some("the `tools` column does not reach the model, which is offered `agent.tools`".to_owned());
        }
        let has_no_schemas = cell.as_text() != Some("[]") && messages::tools(cell).is_ok_and(|tools| tools.is_empty());
        has_no_schemas.then(|| "the `tools` column holds no JSON schemas, so it does not reach the model".to_owned())
    }

    fn warnings_of(&self, row: &Cell) -> Vec<String> {
        let Ok((conversation, first)) = self.with_completion(row) else { return Vec::new() };
        let mut warnings = self.renderer().warnings(&conversation);
        let Some(supervision) = self.supervision else { return warnings };
        if let Some(message) = conversation.messages[first..].iter().find(|message| !has_usual_role(message)) {
            let role = excerpt(&message.role);
            warnings.push(format!("[sft] learns only the role \"assistant\", and a message has the role {role}"));
        }
        if supervision.loses_reasoning(self.renderer(), &conversation, first) {
            warnings.push(
                "the chat template leaves the replies' reasoning out, so [sft] does not learn it. Write it into \
                 `content` in a form that the template keeps"
                    .to_owned(),
            );
        }
        warnings
    }

    fn renderer(&self) -> Renderer<'run> {
        Renderer { settings: self.loader.settings, tokenizer: self.loader.tokenizer }
    }

    fn source(&self, row: &Cell) -> Option<String> {
        let name = row.field(self.source_field?).ok()??.as_text()?.trim();
        (!name.is_empty()).then(|| name.to_owned())
    }

    fn conversation(&self, row: &Cell) -> Result<Conversation, String> {
        let is_version_1 = self.loader.row_rules == RowRules::Version1;
        let mut messages = match &self.prompt {
            PromptSource::Field(name) => {
                match row.field(name)?.ok_or_else(|| format!("it has no `{name}`"))? {
                    // Version 1 took indented JSON for plain text.
                    Cell::Text(text) if is_version_1 && !text.starts_with("[{") => vec![Message::new("user", text)],
                    cell => messages::from_cell(&self.unpadded(cell), "user", "the prompt")?,
                }
            }
            PromptSource::Template(template) => vec![Message::new("user", &template.render(row)?)],
            PromptSource::Agent => vec![Message::new("user", "")],
        };
        self.renderer().add_system(&mut messages);
        if is_version_1 {
            let plain = messages.iter().map(|message| Message::new(&message.role, message.text()));
            return Ok(Conversation { messages: plain.collect(), tools: Vec::new() });
        }
        let tools = match row.field("tools")? {
            Some(cell) if !self.loader.needs.own_tools => messages::tools(&self.unpadded(cell))?,
            _ => Vec::new(),
        };
        Ok(Conversation { messages, tools })
    }

    /// Parquet gives a record the keys of all its column's records, so a call would gain every other tool's arguments.
    fn unpadded<'row>(&self, cell: &'row Cell) -> Cow<'row, Cell> {
        if self.format == Format::Parquet { Cow::Owned(cell.without_padding()) } else { Cow::Borrowed(cell) }
    }
}

fn first_filled<'rows>(rows: &'rows [Row], column: &str) -> Option<&'rows Cell> {
    rows.iter().find_map(|row| row.cells.field(column).ok()?.filter(|cell| !cell.is_blank()))
}

/// TRL passes this column to the chat template.
fn unread_template_options(rows: &[Row]) -> Option<String> {
    first_filled(rows, "chat_template_kwargs")?;
    Some("the `chat_template_kwargs` column does not reach the template: `data.thinking` serves all rows".into())
}

impl PromptSource<'_> {
    fn holds_messages(&self, row: &Cell) -> bool {
        let Self::Field(name) = self else { return false };
        row.field(name).is_ok_and(|cell| cell.is_some_and(messages::is_list))
    }
}
