//! Patterns of file names, on disk and on the hub: `*` is any part of a name, and `**` any number of folders.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use crate::files::is_taken;

/// As in a shell, a wildcard passes over hidden names.
fn name_matches(pattern: &str, name: &str) -> bool {
    let Some((start, rest)) = pattern.split_once('*') else { return pattern == name };
    let (middle, end) = rest.rsplit_once('*').unwrap_or(("", rest));
    let between = name.strip_prefix(start).and_then(|name| name.strip_suffix(end));
    let in_order = |between| middle.split('*').try_fold(between, |left: &str, part| Some(left.split_once(part)?.1));
    !(start.is_empty() && name.starts_with('.')) && between.and_then(in_order).is_some()
}

/// A last `**` takes every file below.
fn parts(pattern: &str) -> Vec<&str> {
    let mut parts: Vec<_> = pattern.split('/').collect();
    if parts.last() == Some(&"**") {
        parts.push("*");
    }
    parts
}

pub fn matches(pattern: &str, path: &str) -> bool {
    fn from(parts: &[&str], names: &[&str]) -> bool {
        match (parts, names) {
            (["**", rest @ ..], [name, below @ ..]) => {
                from(rest, names) || (name_matches("*", name) && from(parts, below))
            }
            ([part, rest @ ..], [name, below @ ..]) => name_matches(part, name) && from(rest, below),
            _ => parts.is_empty() && names.is_empty(),
        }
    }
    from(&parts(pattern), &path.split('/').collect::<Vec<_>>())
}

/// The files that match, sorted.
pub fn on_disk(pattern: &str) -> io::Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    walk(Path::new(if pattern.starts_with('/') { "/" } else { "." }), &parts(pattern), &mut found)?;
    found.sort();
    found.dedup();
    Ok(found)
}

fn walk(path: &Path, parts: &[&str], found: &mut Vec<PathBuf>) -> io::Result<()> {
    let Some((&part, rest)) = parts.split_first() else {
        // A link that leads nowhere is a lost file, which reading will report.
        if is_taken(path) && !path.is_dir() {
            found.push(path.to_owned());
        }
        return Ok(());
    };
    if !part.contains('*') {
        return walk(&path.join(part), rest, found);
    }
    if part == "**" {
        walk(path, rest, found)?;
    }
    for name in names_in(path)?.into_iter().filter(|name| name_matches(part, name)) {
        let inner = path.join(name);
        match part {
            // A link may lead back up.
            "**" if inner.is_symlink() => {}
            "**" => walk(&inner, parts, found)?,
            _ => walk(&inner, rest, found)?,
        }
    }
    Ok(())
}

/// Sorted, and empty for what is no folder.
pub fn names_in(folder: &Path) -> io::Result<Vec<String>> {
    let entries = match fs::read_dir(folder) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => return Ok(Vec::new()),
        entries => entries?,
    };
    let names = entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()));
    let mut names = names.collect::<io::Result<Vec<_>>>()?;
    names.sort();
    Ok(names)
}

#[test]
fn the_disk_and_a_listing_match_alike() {
    let folder = tempfile::tempdir().unwrap();
    let files = [".hidden/a.csv", "._a.csv", "a.csv", "aba.csv", "b[1].tsv", "x/a.csv", "x/y/a.csv"];
    for file in files.map(|file| folder.path().join(file)) {
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::write(file, "").unwrap();
    }
    for (pattern, wanted) in [
        ("*.csv", &["a.csv", "aba.csv"][..]),
        ("a*a.csv", &["aba.csv"]),
        ("*b*.*sv", &["aba.csv", "b[1].tsv"]),
        ("b[1]*", &["b[1].tsv"]),
        ("*/a.csv", &["x/a.csv"]),
        ("**/a.csv", &["a.csv", "x/a.csv", "x/y/a.csv"]),
        ("x/**", &["x/a.csv", "x/y/a.csv"]),
        ("z/*", &[]),
    ] {
        assert_eq!(files.into_iter().filter(|file| matches(pattern, file)).collect::<Vec<_>>(), wanted, "{pattern}");
        let found = on_disk(&format!("{}/{pattern}", folder.path().display())).unwrap();
        assert_eq!(found, wanted.iter().map(|file| folder.path().join(file)).collect::<Vec<_>>(), "{pattern}");
    }
}
