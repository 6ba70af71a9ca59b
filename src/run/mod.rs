//! A run: its folder, logs and checkpoints, and the loop that fills them.

mod adapter;
mod advice;
mod answers;
mod checkpoint;
mod collapse;
mod evaluations;
mod final_model;
mod folder;
mod inference;
mod lock;
mod logs;
mod merged;
mod origin;
mod record;
mod resume;
mod saver;
mod session;
mod soundness;
mod start;
mod starting_adapter;
mod store;
mod summary;
mod superseded;
mod tracker;
mod trained;

pub use advice::{LARGE_GAP, MANY_TRUNCATED, evaluation_cure, gap_cure, pool_cure};
pub use answers::SavedAnswers;
pub use collapse::{Collapse, Sampled};
pub use evaluations::are_alike;
pub use folder::RunFolder;
pub use inference::load_engine;
pub use record::Record;
pub use soundness::Finite;
pub use start::{Launch, train};
pub use starting_adapter::{StartingAdapter, lost_adapter_warning};
pub use trained::{Trained, Which};
