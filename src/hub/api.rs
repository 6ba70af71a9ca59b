//! What the hub's API says of a data set: a revision's commit, and a commit's files.

use serde::Deserialize;

use super::http::{Client, Fault};
use super::name::{Name, is_commit, stays_inside};

pub fn commit(client: &Client, name: &Name) -> Result<String, Fault> {
    #[derive(Deserialize)]
    struct Info {
        sha: String,
    }
    let (Info { sha }, _) = client.json(&name.api_path("revision", &name.revision))?;
    if is_commit(&sha) { Ok(sha) } else { Err(Fault::Protocol("its answer names no commit".to_owned())) }
}

/// Sorted. The hub gives them a page at a time.
pub fn files(client: &Client, name: &Name, commit: &str) -> Result<Vec<String>, Fault> {
    #[derive(Deserialize)]
    struct Entry {
        #[serde(rename = "type")]
        kind: String,
        path: String,
    }
    let (mut files, mut query) = (Vec::new(), Some("recursive=true".to_owned()));
    while let Some(this_page) = query {
        let (entries, next): (Vec<Entry>, _) =
            client.json(&format!("{}?{this_page}", name.api_path("tree", commit)))?;
        query = next.filter(|next| *next != this_page);
        files.extend(entries.into_iter().filter(|entry| entry.kind == "file").map(|entry| entry.path));
    }
    if let Some(file) = files.iter().find(|file| !stays_inside(file)) {
        return Err(Fault::Protocol(format!("it lists {file:?}, which is outside the repository")));
    }
    files.sort();
    Ok(files)
}
