//! A data value, whichever format it came from. Unlike `serde_json::Value` it keeps a number's digits.

use std::fmt;

use serde::de::{Deserializer, MapAccess, Visitor};
use serde::ser::{Error as _, Serialize, Serializer};
use serde_json::value::RawValue;

pub const MAX_NESTING: usize = 32;

#[derive(Clone, Debug, PartialEq)]
pub enum Cell {
    Null,
    Bool(bool),
    /// As JSON writes it.
    Number(String),
    Text(String),
    List(Vec<Cell>),
    Record(Vec<(String, Cell)>),
}

impl Cell {
    pub fn from_json(json: &RawValue) -> Result<Self, String> {
        if nesting(json.get()) > MAX_NESTING {
            return Err(format!("it is nested more than {MAX_NESTING} levels deep"));
        }
        Self::from_shallow_json(json.get())
    }

    /// Reads the text again at each level.
    fn from_shallow_json(json: &str) -> Result<Self, String> {
        let explain = |error: serde_json::Error| error.to_string();
        let inner = |json: &RawValue| Self::from_shallow_json(json.get());
        Ok(match json.as_bytes()[0] {
            b'n' => Self::Null,
            b't' | b'f' => Self::Bool(json == "true"),
            b'"' => Self::Text(serde_json::Deserializer::from_str(json).deserialize_bytes(LossyText).map_err(explain)?),
            b'[' => {
                let items: Vec<&RawValue> = serde_json::from_str(json).map_err(explain)?;
                Self::List(items.into_iter().map(inner).collect::<Result<_, _>>()?)
            }
            b'{' => {
                let members = serde_json::Deserializer::from_str(json).deserialize_map(Members).map_err(explain)?;
                let members = members.into_iter().map(|(name, value)| Ok((name, inner(value)?)));
                Self::Record(members.collect::<Result<_, String>>()?)
            }
            _ => Self::Number(json.to_owned()),
        })
    }

    pub fn members(&self) -> &[(String, Cell)] {
        match self {
            Self::Record(members) => members,
            _ => &[],
        }
    }

    pub fn items(&self) -> &[Cell] {
        match self {
            Self::List(items) => items,
            _ => &[],
        }
    }

    /// Without the members of records that are null. A message keeps its `content`.
    pub fn without_padding(&self) -> Self {
        match self {
            Self::List(items) => Self::List(items.iter().map(Self::without_padding).collect()),
            Self::Record(members) => {
                let is_message = members.iter().any(|(name, cell)| name == "role" && *cell != Self::Null);
                let kept =
                    members.iter().filter(|(name, cell)| *cell != Self::Null || (is_message && name == "content"));
                Self::Record(kept.map(|(name, cell)| (name.clone(), cell.without_padding())).collect())
            }
            _ => self.clone(),
        }
    }

    /// The value at a name or a dotted path. An exact name goes before one that is only spelt alike.
    pub fn field(&self, path: &str) -> Result<Option<&Cell>, String> {
        if let Some(cell) = self.child(path)? {
            return Ok(Some(cell));
        }
        match path.split_once('.') {
            Some((first, rest)) => self.child(first)?.map_or(Ok(None), |cell| cell.field(rest)),
            None => Ok(None),
        }
    }

    fn child(&self, name: &str) -> Result<Option<&Cell>, String> {
        if let Self::List(items) = self {
            return Ok(name.parse().ok().and_then(|index: usize| items.get(index)));
        }
        let exact = self.members().iter().any(|(key, _)| key == name);
        let mut found = self.members().iter().filter(|(key, _)| if exact { key == name } else { alike(key, name) });
        match (found.next(), found.next()) {
            (Some((_, first)), Some((_, second))) if first != second => {
                Err(format!("it has two fields named `{name}`"))
            }
            (first, _) => Ok(first.map(|(_, cell)| cell)),
        }
    }

    pub fn is_blank(&self) -> bool {
        match self {
            Self::Null => true,
            Self::Bool(_) | Self::Number(_) => false,
            Self::Text(text) => text.trim().is_empty(),
            Self::List(items) => items.iter().all(Self::is_blank),
            Self::Record(members) => members.iter().all(|(_, cell)| cell.is_blank()),
        }
    }

    /// The text of a single value; `None` for a record or a list of several.
    pub fn as_text(&self) -> Option<&str> {
        match self {
            Self::Null => Some(""),
            Self::Bool(value) => Some(if *value { "true" } else { "false" }),
            Self::Number(text) | Self::Text(text) => Some(text),
            Self::List(items) if items.len() == 1 => items[0].as_text(),
            Self::List(_) | Self::Record(_) => None,
        }
    }

    pub fn to_json(&self) -> Box<RawValue> {
        serde_json::value::to_raw_value(self).expect("a cell's numbers are JSON")
    }
}

/// An object's members, unparsed. `None` for other JSON.
pub fn members(json: &RawValue) -> Option<Vec<(String, &RawValue)>> {
    serde_json::Deserializer::from_str(json.get()).deserialize_map(Members).ok()
}

/// How deep the brackets of valid JSON go.
fn nesting(json: &str) -> usize {
    let (mut depth, mut deepest, mut in_string) = (0, 0, false);
    let mut bytes = json.bytes();
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => _ = bytes.next(),
            b'"' => in_string = !in_string,
            b'[' | b'{' if !in_string => depth += 1,
            b']' | b'}' if !in_string => depth -= 1,
            _ => {}
        }
        deepest = deepest.max(depth);
    }
    deepest
}

/// Whether two names differ only as headers do: `Final Answer`, `final_answer`, `finalAnswer`.
pub fn alike(first: &str, second: &str) -> bool {
    fn letters(name: &str) -> impl Iterator<Item = char> {
        name.chars().filter(|&letter| !letter.is_whitespace() && !"_-".contains(letter)).flat_map(char::to_lowercase)
    }
    letters(first).eq(letters(second))
}

impl Serialize for Cell {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Null => serializer.serialize_unit(),
            Self::Bool(value) => serializer.serialize_bool(*value),
            Self::Number(digits) => {
                serde_json::from_str::<&RawValue>(digits).map_err(S::Error::custom)?.serialize(serializer)
            }
            Self::Text(text) => serializer.serialize_str(text),
            Self::List(items) => serializer.collect_seq(items),
            Self::Record(members) => serializer.collect_map(members.iter().map(|(name, cell)| (name, cell))),
        }
    }
}

/// Reads a string that may hold half of a surrogate pair, as Python writes one that was cut inside an emoji.
struct LossyText;

impl Visitor<'_> for LossyText {
    type Value = String;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a string")
    }

    fn visit_bytes<E>(self, bytes: &[u8]) -> Result<String, E> {
        Ok(String::from_utf8_lossy(bytes).into_owned())
    }
}

/// Reads an object's members in order, repeated names included.
struct Members;

impl<'json> Visitor<'json> for Members {
    type Value = Vec<(String, &'json RawValue)>;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'json>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        std::iter::from_fn(|| map.next_entry().transpose()).collect()
    }
}
