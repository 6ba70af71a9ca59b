//! A run: its folder, logs and checkpoints, and the loop that fills them.

mod advice;
mod checkpoint;
mod export;
mod folder;
mod logs;
mod record;
mod saver;
mod session;
mod start;
mod store;
mod summary;

pub use advice::{LARGE_GAP, gap_cure, pool_cure};
pub use export::{Trained, Which};
pub use folder::RunFolder;
pub use record::Record;
pub use start::{Launch, train};
