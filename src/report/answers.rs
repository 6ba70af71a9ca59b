//! Answers as the report shows them: the samples of training, and what the last evaluation got wrong.

use serde::Serialize;

use super::history::{History, Sample};
use super::numbers::{number, thousands};
use crate::console::ending;
use crate::model::Message;
use crate::train::Graded;

const PROMPTS_SHOWN: usize = 3;
const ANSWERS_SHOWN: usize = 8;

/// Some problems, under a heading.
#[derive(Serialize)]
pub struct Section {
    pub title: String,
    pub groups: Vec<Group>,
}

#[derive(Serialize)]
pub struct Group {
    /// Where in the data it is.
    pub place: Option<String>,
    pub prompt: String,
    pub reference: Option<String>,
    pub answers: Vec<Answer>,
}

#[derive(Serialize)]
pub struct Answer {
    pub text: String,
    /// An episode's whole conversation, which stands in for the prompt and the text.
    turns: Vec<Turn>,
    /// The end of the text, where the result usually stands.
    ending: String,
    /// `None` for a warm start's row.
    reward: Option<String>,
    rewarded: bool,
    pub truncated: bool,
}

#[derive(Serialize)]
struct Turn {
    speaker: String,
    reasoning: Option<String>,
    text: String,
    calls: Vec<String>,
}

/// `samples` are those of one step.
pub fn sampled(samples: &[Sample]) -> Section {
    let answer = |sample: &Sample| {
        let answer = Answer::new(&sample.completion, &sample.messages, sample.reward, sample.truncated);
        Answer { reward: answer.reward.filter(|_| sample.group.is_some()), ..answer }
    };
    let groups = samples.chunk_by(|a, b| a.group.is_some() && a.group == b.group).take(PROMPTS_SHOWN);
    let groups = groups.map(|group| Group {
        place: None,
        prompt: group[0].prompt.clone(),
        reference: group[0].answer.clone(),
        answers: group.iter().take(ANSWERS_SHOWN).map(answer).collect(),
    });
    Section { title: format!("Step {}", thousands(samples[0].step.into())), groups: groups.collect() }
}

/// At most so many `problems`, spread evenly over the data so that one source does not fill the list.
pub fn wrong(run: &History, problems: usize) -> Option<Section> {
    let wrong: Vec<&Graded> = run.answers.iter().filter(|answer| answer.is_wrong()).collect();
    let all: Vec<_> = wrong.chunk_by(|a, b| (a.row, &a.source) == (b.row, &b.source)).collect();
    let shown = problems.min(all.len());
    let answer = |graded: &&Graded| Answer {
        rewarded: false,
        ..Answer::new(&graded.completion, &graded.messages, graded.reward, graded.truncated)
    };
    let groups = (0..shown).map(|index| all[index * all.len() / shown]).map(|group| {
        let Graded { row, source, prompt, answer: reference, messages, .. } = group[0];
        // An agent need not ask the row's own prompt.
        let question = messages.iter().find(|message| message.role == "user");
        Group {
            place: Some(source.as_ref().map_or(format!("row {row}"), |source| format!("row {row}, {source}"))),
            prompt: question.map_or(prompt.as_str(), Message::text).into(),
            reference: reference.clone(),
            answers: group.iter().take(ANSWERS_SHOWN).map(answer).collect(),
        }
    });
    let truncated = wrong.iter().filter(|answer| answer.truncated).count();
    let [count, total, truncated] = [wrong.len(), run.answers.len(), truncated].map(|count| thousands(count as f64));
    let step = thousands(run.evals.last()?.step.into());
    let title = format!("{count} of {total} at step {step}, {truncated} of them truncated");
    (shown > 0).then(|| Section { title, groups: groups.collect() })
}

impl Answer {
    fn new(text: &str, messages: &[Message], reward: Option<f64>, truncated: bool) -> Self {
        Self {
            text: text.into(),
            turns: messages.iter().map(Turn::new).collect(),
            ending: ending(text.trim_end(), 50),
            reward: Some(match reward {
                Some(reward) if reward.fract() == 0.0 => thousands(reward),
                Some(reward) => number(reward),
                None => "none".into(),
            }),
            rewarded: reward > Some(0.0),
            truncated,
        }
    }
}

impl Turn {
    fn new(message: &Message) -> Self {
        let calls = message.tool_calls.iter().map(|call| {
            let (name, arguments) = (&call.function.name, &call.function.arguments);
            format!("{name}({})", arguments.as_str().map_or_else(|| arguments.to_string(), str::to_owned))
        });
        Self {
            speaker: message.name.as_ref().map_or(message.role.clone(), |name| format!("{}: {name}", message.role)),
            reasoning: message.reasoning_content.clone(),
            text: message.text().into(),
            calls: calls.collect(),
        }
    }
}
