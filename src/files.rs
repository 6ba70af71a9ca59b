//! Reads text as editors save it, and writes files so that a crash never leaves half of one.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};

use crate::error::bad_input;

/// UTF-8, without any byte-order mark.
pub fn read_text(path: &Path) -> Result<String> {
    let text = fs::read_to_string(path).map_err(|error| bad_input!("cannot read {}: {error}", path.display()))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

/// After a crash, `to` has either its old contents or all that `fill` wrote.
pub fn write_whole(to: &Path, fill: impl FnOnce(&mut File) -> Result<()>) -> Result<()> {
    // One name for every attempt, so that what a killed one left is written over.
    let partial = to.with_added_extension("partial");
    let write = || -> Result<()> {
        let mut file = File::create(&partial)?;
        fill(&mut file)?;
        file.sync_all()?;
        Ok(rename_durably(&partial, to)?)
    };
    write().inspect_err(|_| drop(fs::remove_file(&partial))).with_context(|| format!("cannot write {}", to.display()))
}

pub fn replace_file(to: &Path, contents: impl AsRef<[u8]>) -> Result<()> {
    write_whole(to, |file| Ok(file.write_all(contents.as_ref())?))
}

pub fn rename_durably(from: &Path, to: &Path) -> std::io::Result<()> {
    fs::rename(from, to)?;
    match to.parent() {
        Some(parent) if cfg!(unix) => File::open(Path::new(".").join(parent))?.sync_all(),
        _ => Ok(()),
    }
}

/// Unlike `exists`, it also holds for a link that leads nowhere.
pub fn is_taken(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

/// Creates the folder for `fill` to write into. If that fails at its first file, no new folder is left.
pub fn fill_folder(path: &Path, fill: impl FnOnce() -> Result<()>) -> Result<()> {
    let is_new = !is_taken(path);
    fs::create_dir_all(path).with_context(|| format!("cannot create {}", path.display()))?;
    let filled = fill();
    if filled.is_err() && is_new {
        let _ = fs::remove_dir(path);
    }
    filled
}

pub fn remove_file(path: &Path) -> Result<()> {
    if !is_taken(path) {
        return Ok(());
    }
    fs::remove_file(path).with_context(|| format!("cannot remove {}", path.display()))
}

pub fn remove_folder(path: &Path) -> Result<()> {
    if !path.exists() {
        return Ok(());
    }
    fs::remove_dir_all(path).with_context(|| format!("cannot remove {}", path.display()))
}

#[test]
fn a_failed_write_keeps_the_old_contents_and_leaves_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run.json");
    replace_file(&path, "old").unwrap();
    write_whole(&path, |file| file.write_all(b"new").map(|()| anyhow::bail!("the disk is full"))?).unwrap_err();
    assert_eq!((read_text(&path).unwrap().as_str(), folder.path().read_dir().unwrap().count()), ("old", 1));
}
