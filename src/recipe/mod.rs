//! The recipe: parsed, overridden and validated once, then only read.

mod baseline;
mod builtin;
mod changes;
mod evaluation;
mod keys;
mod settings;
mod source;
mod suggest;
mod supervision;
#[cfg(test)]
mod tests;
mod validate;
mod warnings;

pub use baseline::Baseline;
pub use builtin::Builtin;
pub use evaluation::EvalSettings;
pub use settings::{LossKind, LossSettings, OptimizerSettings, Recipe, Scale, Schedule, TrackerKind};
pub use source::Source;
pub use supervision::{SftSettings, TeacherSettings};
