use serde_json::{Value, json};

use super::calls::CallFormat::{self, Bare, Marked, Parameters, Tagged};
use super::{Conversation, Dialect, Exchange, Reader};
use crate::model::{Message, Model};
use crate::rollout::SampledTurn;
use crate::tiny_model::{TinyModel, add_special_tokens};

const MISTRAL: CallFormat = Marked("[TOOL_CALLS]");

/// The reasoning, the content, each call as `NAME ARGUMENTS`, and the number of faults.
fn read(reader: &Reader, text: &str) -> Value {
    let reply = reader.read(text, 0);
    let calls = reply.message.tool_calls.iter().map(|call| &call.function);
    let calls: Vec<_> = calls.map(|call| format!("{} {}", call.name, call.arguments.as_str().unwrap())).collect();
    json!([reply.message.reasoning_content, reply.message.content, calls, reply.faults.len()])
}

fn cases() -> Vec<(CallFormat, &'static str, Value)> {
    let broken = r#"<tool_call>{"name": "f", "arguments": {"x": 1+1}}</tool_call>"#;
    let thought = r#"So <think> <tool_call>{"name": "f"}</tool_call>"#;
    let unclosed = "<tool_call>\n<function=f>\n<parameter=x>\n1\n</function>\n</tool_call>";
    let twice = "<tool_call><function=f><parameter=x>1</parameter><parameter=x>2</parameter></function></tool_call>";
    vec![
        (
            Tagged,
            " Just an answer, which is long enough to stream. ",
            json!([null, " Just an answer, which is long enough to stream. ", [], 0]),
        ),
        (
            Tagged,
            "<think>\nFirst I add, and then I look.\n</think>\n\nLet me work it out with the tool.\n<tool_call>\n{\"name\": \"f\", \"arguments\": {\"x\": 123456789012345678901234567890}}\n</tool_call>\n<tool_call>{\"name\": \"g\"}</tool_call>",
            json!([
                "First I add, and then I look.",
                "Let me work it out with the tool.",
                [r#"f {"x": 123456789012345678901234567890}"#, "g {}"],
                0
            ]),
        ),
        (
            Tagged,
            r#"<tool_call>{"name": "f", "arguments": {"x": "</tool_call>é"}}"#,
            json!([null, null, [r#"f {"x": "</tool_call>é"}"#], 0]),
        ),
        (
            Tagged,
            r#"<tool_call>{"name": "f", "arguments": "{\"x\": 1}"}</tool_call>"#,
            json!([null, null, [r#"f {"x": 1}"#], 0]),
        ),
        (Tagged, broken, json!([null, broken, [], 1])),
        (
            Tagged,
            r#"<tool_call></tool_call><tool_call>{"name": "g"}</tool_call>"#,
            json!([null, "<tool_call></tool_call>", ["g {}"], 1]),
        ),
        (
            Tagged,
            r#"<tool_call>{"name": "f", "arguments": 3}"#,
            json!([null, r#"<tool_call>{"name": "f", "arguments": 3}"#, [], 1]),
        ),
        (
            Tagged,
            r#"<think>or <tool_call>{"name": "f"}</tool_call>"#,
            json!([r#"or <tool_call>{"name": "f"}</tool_call>"#, "", [], 0]),
        ),
        (Tagged, thought, json!([null, thought, [], 0])),
        (
            Bare,
            r#"{"name": "f", "parameters": {"x": 1}}; {"name": "g", "parameters": {}}"#,
            json!([null, null, [r#"f {"x": 1}"#, "g {}"], 0]),
        ),
        (
            Bare,
            r#"{"answer": "a JSON reply is no call"}"#,
            json!([null, r#"{"answer": "a JSON reply is no call"}"#, [], 0]),
        ),
        (Bare, r#"{"name": "f", "param"#, json!([null, r#"{"name": "f", "param"#, [], 1])),
        (
            MISTRAL,
            r#"[THINK]Hm[/THINK]Yes[TOOL_CALLS]f[ARGS]{"x": 1}[TOOL_CALLS]g[CALL_ID]abc[ARGS]{}"#,
            json!(["Hm", "Yes", [r#"f {"x": 1}"#, "g {}"], 0]),
        ),
        (
            MISTRAL,
            r#"[TOOL_CALLS] [{"name": "f", "arguments": {}}, {"name": "g", "arguments": {}}]"#,
            json!([null, null, ["f {}", "g {}"], 0]),
        ),
        (
            Parameters,
            "<think>\nHm\n</think>\n\nSo.\n\n<tool_call>\n<function=f>\n<parameter=x>\n123456789012345678901234567890\n</parameter>\n<parameter=y>\n a\n</parameter> b\n\n</parameter>\n</function>\n</tool_call>\n<tool_call>\n<function=g>\n</function>",
            json!([
                "Hm",
                "So.",
                [r#"f {"x": 123456789012345678901234567890, "y": " a\n</parameter> b\n"}"#, "g {}"],
                0
            ]),
        ),
        (Parameters, unclosed, json!([null, unclosed, [], 1])),
        (Parameters, twice, json!([null, twice, [], 1])),
        (Parameters, broken, json!([null, broken, [], 1])),
        (MISTRAL, "[TOOL_CALLS]f", json!([null, "[TOOL_CALLS]f", [], 1])),
        (Marked("<|tool_call|>"), r#"<|tool_call|>[{"name": "f", "arguments": {}}]"#, json!([null, null, ["f {}"], 0])),
    ]
}

#[test]
fn each_family_has_its_calls_and_reasoning_read() {
    for (format, text, expected) in cases() {
        assert_eq!(read(&Reader { calls: Some(format), ..Reader::default() }, text), expected, "{text}");
    }
    let call = r#"<tool_call>{"name": "f"}</tool_call>"#;
    assert_eq!(read(&Reader::default(), call), json!([null, call, [], 0]), "no tools were offered");
    let open_thought = Reader::thought_opened_by("assistant\n<think>\n");
    let reader = Reader { open_thought, stop_strings: vec!["END".into()], ..Reader::default() };
    assert_eq!(read(&reader, "Hm</think>5END."), json!(["Hm", "5", [], 0]));
}

#[test]
fn a_bare_value_takes_the_type_in_its_schema() {
    for (schema, written, expected) in [
        (json!({"type": "string"}), "5", r#""5""#),
        (json!({"type": "string"}), "None", r#""None""#),
        (json!({"type": "string"}), "", r#""""#),
        (json!({"type": "string", "nullable": true}), "None", "null"),
        (json!({"type": ["string", "null"]}), "[1]", r#""[1]""#),
        (json!({"anyOf": [{"type": "string"}, {"type": "null"}]}), "null", "null"),
        (json!({"enum": ["1", "2"]}), "1", r#""1""#),
        (json!({"type": "integer"}), " 5", "5"),
        (json!({"type": "integer"}), "five", r#""five""#),
        (json!({"type": "boolean"}), "True", "true"),
        (json!({"type": "array"}), r#"["a", 1.50]"#, r#"["a", 1.50]"#),
    ] {
        let tools = vec![json!({"function": {"name": "f", "parameters": {"properties": {"x": schema}}}})];
        let text =
            format!("<tool_call>\n<function=f>\n<parameter=x>\n{written}\n</parameter>\n</function>\n</tool_call>");
        let calls = &read(&Reader { calls: Some(Parameters), tools, ..Reader::default() }, &text)[2];
        assert_eq!(calls[0], format!(r#"f {{"x": {expected}}}"#), "{schema}");
    }
}

#[test]
fn what_is_streamed_early_is_the_start_of_the_whole_reply() {
    let mut streamed = 0;
    for (format, text, _) in cases() {
        let reader = Reader { calls: Some(format), ..Reader::default() };
        let whole = reader.read(text, 0).message;
        for (end, _) in text.char_indices() {
            let (reasoning, content) = reader.settled(&text[..end]);
            assert!(whole.reasoning_content.as_deref().unwrap_or_default().starts_with(reasoning), "{text} at {end}");
            assert!(whole.text().starts_with(content), "{text} at {end}");
            streamed += usize::from(!content.is_empty());
        }
    }
    assert!(streamed > 50);
}

/// As Qwen3's, it drops the thoughts of earlier replies.
const TEMPLATE: &str = "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<s>{{ m.role }}:\
    {{ m.content.split('</think>')[-1] }}<|im_end|>.{% endfor %}{% if add_generation_prompt %}<s>assistant:{% endif %}";

struct Talk {
    model: Model,
    conversation: Conversation,
}

impl Talk {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        TinyModel { chat_template: Some(TEMPLATE.into()), ..TinyModel::qwen2().byte_level() }.write(folder.path());
        add_special_tokens(folder.path(), &["<|im_end|>"]);
        Self { model: Model::open(folder.path()).unwrap(), conversation: Conversation::default() }
    }

    /// Answers `messages`, which are the user's and the assistant's in turn, with `reply`.
    fn ask(&mut self, messages: &[&str], reply: &str) {
        let roles = ["user", "assistant"].into_iter().cycle();
        self.send(roles.zip(messages).map(|(role, text)| Message::new(role, text)).collect(), reply);
    }

    fn send(&mut self, messages: Vec<Message>, reply: &str) {
        let dialect = Dialect::new(&self.model, None).unwrap();
        let prompt = self.conversation.prompt(&dialect, messages, Vec::new()).unwrap();
        let tokens = dialect.tokenizer.encode(reply, false).unwrap();
        let text = dialect.text(&tokens).unwrap();
        let reply = Reader { calls: Some(dialect.calls), ..Reader::default() }.read(&text, 0);
        let sampled = SampledTurn { logprobs: vec![-1.0; tokens.len()], tokens, truncated: false };
        self.conversation.push(Exchange { prompt, sampled, text, reply });
    }

    /// Each sequence, with its sampled spans in «».
    fn sequences(&self) -> Vec<String> {
        let text = |tokens: &[u32]| self.model.tokenizer.decode_with_special_tokens(tokens).unwrap();
        let mut all = Vec::new();
        for transcript in self.conversation.transcripts() {
            let (tokens, mut shown, mut end) = (&transcript.sequence.tokens, text(&transcript.prompt), 0);
            assert_eq!(transcript.sequence.logprobs.len(), transcript.sequence.sampled_tokens());
            for span in &transcript.sequence.sampled {
                shown += &format!("{}«{}»", text(&tokens[end..span.start]), text(&tokens[span.clone()]));
                end = span.end;
            }
            assert_eq!(end, tokens.len());
            all.push(shown.replace("<|im_end|>", "|").replace("<s>user:", "U:").replace("<s>assistant:", "A:"));
        }
        all
    }
}

#[test]
fn a_continuation_keeps_the_sampled_tokens_and_closes_a_reply_that_was_cut() {
    let mut talk = Talk::new();
    talk.ask(&["q"], "<think>hm</think> one <|im_end|>");
    talk.ask(&["q", "one", "r"], "tw");
    talk.ask(&["q", "one", "r", "tw", "s"], "three<|im_end|>");
    assert_eq!(talk.sequences(), ["U:q|.A:«<think>hm</think> one |».U:r|.A:«tw»|.U:s|.A:«three|»"]);
    assert_eq!(talk.conversation.messages().len(), 6);
}

#[test]
fn a_call_is_recognised_however_the_client_writes_it_back() {
    let mut talk = Talk::new();
    talk.ask(&["q"], r#"<tool_call>{"name":"f","arguments":{"x":1,"y":2}}</tool_call><|im_end|>"#);
    let call = json!({"id": "other", "function": {"name": "f", "arguments": r#"{"y": 2, "x": 1}"#}});
    let messages = json!([
        {"role": "user", "content": [{"type": "text", "text": "q"}]},
        {"role": "assistant", "content": null, "refusal": null, "tool_calls": [call]},
        {"role": "tool", "content": "3", "tool_call_id": "other"},
    ]);
    talk.send(serde_json::from_value(messages).unwrap(), "3<|im_end|>");
    let whole = r#"U:q|.A:«<tool_call>{"name":"f","arguments":{"x":1,"y":2}}</tool_call>|».<s>tool:3|.A:«3|»"#;
    assert_eq!(talk.sequences(), [whole]);
}

#[test]
fn a_rewritten_history_is_another_sequence() {
    let mut talk = Talk::new();
    talk.ask(&["q"], "one<|im_end|>");
    talk.ask(&["q", "in short", "r"], "two<|im_end|>");
    assert_eq!(talk.sequences(), ["U:q|.A:«one|»", "U:q|.A:in short|.U:r|.A:«two|»"]);
}

#[test]
fn of_retries_only_the_one_that_was_continued_or_else_the_last_is_trained() {
    let mut talk = Talk::new();
    ["one", "two", "three"].into_iter().for_each(|reply| talk.ask(&["q"], reply));
    assert_eq!(talk.sequences(), ["U:q|.A:«three»"]);
    talk.ask(&["q", "two", "r"], "four");
    talk.ask(&["q", "two", "r"], "five");
    assert_eq!(talk.sequences(), ["U:q|.A:«two»|.U:r|.A:«five»"]);
    assert_eq!(talk.conversation.used().count(), 2);
}

#[test]
fn a_turn_that_two_branches_share_is_trained_once() {
    let mut talk = Talk::new();
    talk.ask(&["q"], "one");
    talk.ask(&["q", "one", "left"], "two");
    talk.ask(&["q", "one", "right"], "three");
    assert_eq!(talk.sequences(), ["U:q|.A:«one»|.U:left|.A:«two»", "U:q|.A:one|.U:right|.A:«three»"]);
}
