//! Qwen3.5's tool calls: `<function=NAME>`, with each argument as bare text inside `<parameter=KEY>`. Only the tool's
//! schema can tell the number 5 from the string "5".

use serde_json::Value;
use serde_json::value::RawValue;

use crate::model::FunctionCall;

const FUNCTION: &str = "<function=";
const FUNCTION_END: &str = "</function>";
pub const PARAMETER: &str = "<parameter=";
const PARAMETER_END: &str = "</parameter>";

/// The call that `text` starts with, and the text after it.
pub fn parse<'text>(text: &'text str, tools: &[Value]) -> Result<(FunctionCall, &'text str), String> {
    let (name, mut rest) = opening_tag(text, FUNCTION).ok_or(format!("it must start with {FUNCTION}NAME>"))?;
    let mut functions = tools.iter().map(|tool| tool.get("function").unwrap_or(tool));
    let tool = functions.find(|function| function["name"] == name).unwrap_or(&Value::Null);
    let (mut keys, mut members) = (Vec::new(), Vec::new());
    while let Some((key, body)) = opening_tag(rest, PARAMETER) {
        if keys.contains(&key) {
            return Err(format!("it has {key:?} twice"));
        }
        let (value, after) = split_value(body)
            .ok_or(format!("{key:?} must end with {PARAMETER_END}, and the call with {FUNCTION_END}"))?;
        members.push(format!("{}: {}", Value::from(key), as_json(value, &tool["parameters"]["properties"][key])));
        keys.push(key);
        rest = after;
    }
    let rest = rest.trim_start().strip_prefix(FUNCTION_END).ok_or(format!("it must end with {FUNCTION_END}"))?;
    Ok((FunctionCall { name: name.to_owned(), arguments: format!("{{{}}}", members.join(", ")).into() }, rest))
}

/// The name in the tag that `text` starts with, and the text after it.
fn opening_tag<'text>(text: &'text str, start: &str) -> Option<(&'text str, &'text str)> {
    let (name, rest) = text.trim_start().strip_prefix(start)?.split_once('>')?;
    (!name.contains(['<', '\n'])).then_some((name.trim(), rest))
}

/// Nothing in a value is escaped, so it ends only at a closing tag that is followed by what may follow it.
fn split_value(body: &str) -> Option<(&str, &str)> {
    let mut ends = body.match_indices(PARAMETER_END).map(|(at, tag)| (&body[..at], &body[at + tag.len()..]));
    let (value, rest) =
        ends.find(|(_, rest)| [PARAMETER, FUNCTION_END].iter().any(|tag| rest.trim_start().starts_with(tag)))?;
    let value = value.strip_prefix('\n').unwrap_or(value);
    Some((value.strip_suffix('\n').unwrap_or(value), rest))
}

/// What is neither a string by its schema nor JSON stays a string, for the tool to refuse.
fn as_json(value: &str, schema: &Value) -> String {
    // The template writes scalars as Python does.
    let json = match value.trim() {
        "True" => "true",
        "False" => "false",
        "None" => "null",
        other => other,
    };
    let is_string = allows(schema, "string") && !(json == "null" && allows(schema, "null"));
    if is_string || serde_json::from_str::<&RawValue>(json).is_err() {
        Value::from(value).to_string()
    } else {
        json.into()
    }
}

fn allows(schema: &Value, kind: &str) -> bool {
    let list = |key: &str| schema[key].as_array().into_iter().flatten();
    schema["type"] == kind
        || list("type").any(|listed| listed == kind)
        || list("anyOf").chain(list("oneOf")).any(|choice| allows(choice, kind))
        || (kind == "null" && schema["nullable"] == true)
        || (kind == "string" && list("enum").any(Value::is_string))
}
