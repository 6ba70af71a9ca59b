//! Tells faults in what the user gave us (exit 2) from every other failure (exit 1).

use std::fmt;

/// A message that names the file, row or key at fault. It may sit anywhere in an `anyhow` chain.
#[derive(Debug)]
pub struct BadInput(pub String);

impl fmt::Display for BadInput {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl std::error::Error for BadInput {}

/// Formats an `anyhow::Error` that holds a [`BadInput`].
macro_rules! bad_input {
    ($($message:tt)*) => { anyhow::Error::new($crate::error::BadInput(format!($($message)*))) };
}
pub(crate) use bad_input;
