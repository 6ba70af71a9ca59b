//! From data files to tokenized problems. Whatever is wrong with a row is found here, before the first step.

mod answer;
mod cell;
mod dataset;
mod demonstration;
mod document;
mod entry;
mod fields;
mod file;
mod holdout;
mod json;
mod load;
mod messages;
mod one_or_many;
mod order;
mod parquet;
mod pattern;
mod problem;
mod prompt;
mod reader;
mod repeats;
mod row;
mod settings;
mod source;
mod splits;
mod table;
mod template;
#[cfg(test)]
mod tests;

pub use cell::Cell;
pub use dataset::Dataset;
pub use demonstration::Supervision;
pub use entry::is_local;
pub use fields::references;
pub use file::read_json;
pub use load::{Loader, RowRules};
pub use one_or_many::OneOrMany;
pub use order::problem_at;
pub use problem::{Needs, Problem};
pub use repeats::overlap_warning;
pub use settings::{DataSettings, Split};
