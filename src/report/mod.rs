//! `grpo report`: what one or more runs did, for a terminal or as a page.

mod advice;
mod answers;
mod chart;
mod history;
mod numbers;
pub mod page;
mod tables;
pub mod text;

pub use history::History;
