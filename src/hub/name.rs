//! How users name a repository, and how the hub and its cache spell that name.

use std::path::Path;

use crate::gguf::has_gguf_ending;
use crate::model::ADAPTER_CONFIG;

pub const DATASET_PREFIX: &str = "hf://datasets/";
/// The branch into which the hub converts a data set's `main`.
pub const PARQUET_COPY: &str = "refs/convert/parquet";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Model,
    Dataset,
}

#[derive(Debug)]
pub struct Name {
    pub kind: Kind,
    /// `OWNER/NAME`.
    pub id: String,
    /// A branch, tag or commit.
    pub revision: String,
}

impl Name {
    pub fn of_model(text: &str) -> Option<Self> {
        Self::parse(Kind::Model, text)
    }

    /// The data set, and the path in it, which may be empty.
    pub fn of_dataset(url: &str) -> Option<(Self, &str)> {
        Self::with_path(Kind::Dataset, url.strip_prefix(DATASET_PREFIX)?.trim_end_matches('/'))
    }

    /// The model, and one of its files.
    pub fn of_model_file(text: &str) -> Option<(Self, &str)> {
        Self::with_path(Kind::Model, text).filter(|(_, file)| !file.is_empty())
    }

    fn with_path(kind: Kind, rest: &str) -> Option<(Self, &str)> {
        // The hub's own revisions, such as refs/convert/parquet and refs/pr/1, hold two slashes.
        let is_hub_ref = rest.split('/').nth(1)?.ends_with("@refs");
        let slash = rest.match_indices('/').nth(if is_hub_ref { 3 } else { 1 });
        let (name, path) = slash.map_or((rest, ""), |(slash, _)| (&rest[..slash], &rest[slash + 1..]));
        (path.is_empty() || stays_inside(path)).then_some((Self::parse(kind, name)?, path))
    }

    fn parse(kind: Kind, text: &str) -> Option<Self> {
        let (id, revision) = text.split_once('@').unwrap_or((text, "main"));
        let revision = revision.replace("%2F", "/");
        let legal = |letter: char| letter.is_ascii_alphanumeric() || "-_./".contains(letter);
        let valid = id.matches('/').count() == 1 && id.chars().all(legal) && stays_inside(id);
        (valid && stays_inside(&revision)).then(|| Self { kind, id: id.to_owned(), revision })
    }

    pub fn cache_folder(&self) -> String {
        let kind = if self.kind == Kind::Model { "models" } else { "datasets" };
        format!("{kind}--{}", self.id.replace('/', "--"))
    }

    /// Where the hub serves `file`, relative to its endpoint.
    pub fn url_path(&self, revision: &str, file: &str) -> String {
        let kind = if self.kind == Kind::Model { "" } else { "/datasets" };
        let file: Vec<_> = file.split('/').map(percent_encode).collect();
        format!("{kind}/{}/resolve/{}/{}", self.id, percent_encode(revision), file.join("/"))
    }

    /// Where the hub's API answers about a `revision`, relative to its endpoint.
    pub fn api_path(&self, subject: &str, revision: &str) -> String {
        let kind = if self.kind == Kind::Model { "models" } else { "datasets" };
        format!("/api/{kind}/{}/{subject}/{}", self.id, percent_encode(revision))
    }
}

/// A model's hub id, or an address in a data set, at `commit` in place of its own revision. An adapter's folder
/// takes the commit of its base. Other text stays as it is.
pub fn at_commit(text: &str, commit: &str) -> String {
    if is_commit(commit) && Path::new(text).join(ADAPTER_CONFIG).exists() {
        return format!("{text}@{commit}");
    }
    if let Some((name, path)) = Name::of_dataset(text) {
        return format!("{DATASET_PREFIX}{}@{commit}/{path}", name.id).trim_end_matches('/').into();
    }
    if let Some((name, file)) = Name::of_model_file(text).filter(|_| has_gguf_ending(Path::new(text))) {
        return format!("{}@{commit}/{file}", name.id);
    }
    Name::of_model(text).map_or(text.into(), |name| format!("{}@{commit}", name.id))
}

/// A name without the commit that `at_commit` gave it, and that commit.
pub fn split_commit(name: &str) -> (&str, Option<&str>) {
    name.rsplit_once('@')
        .filter(|(_, commit)| is_commit(commit))
        .map_or((name, None), |(name, commit)| (name, Some(commit)))
}

/// `OWNER/NAME`, and the revision if the id has one. A file's name keeps its revision.
pub fn split_revision(id: &str) -> (&str, Option<&str>) {
    id.split_once('@')
        .filter(|_| !has_gguf_ending(Path::new(id)))
        .map_or((id, None), |(id, revision)| (id, Some(revision)))
}

pub fn stays_inside(path: &str) -> bool {
    path.split('/').all(|part| !matches!(part, "" | "." | ".."))
}

pub fn is_commit(revision: &str) -> bool {
    is_hex(revision, 40)
}

pub fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f'))
}

fn percent_encode(text: &str) -> String {
    let is_unreserved = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.~".contains(&byte);
    let encode = |byte: u8| if is_unreserved(byte) { char::from(byte).to_string() } else { format!("%{byte:02X}") };
    text.bytes().map(encode).collect()
}

#[test]
fn revisions_and_files_are_encoded_as_the_hub_expects() {
    for (url, path) in [
        ("o/n/a b/é#.csv", "main/a%20b/%C3%A9%23.csv"),
        ("o/n@v1.0/a.csv", "v1.0/a.csv"),
        ("o/n@refs/convert/parquet/train/0.parquet", "refs%2Fconvert%2Fparquet/train/0.parquet"),
        ("o/n@refs%2Fpr%2F1/a.csv", "refs%2Fpr%2F1/a.csv"),
    ] {
        let url = format!("{DATASET_PREFIX}{url}");
        let (name, file) = Name::of_dataset(&url).unwrap();
        assert_eq!(name.url_path(&name.revision, file), format!("/datasets/o/n/resolve/{path}"));
    }
    for url in ["o", "o/", "o/n/../a.csv", "o/n@/a.csv", "o/n@..%2Fx/a.csv", "../n/a.csv"] {
        assert!(Name::of_dataset(&format!("{DATASET_PREFIX}{url}")).is_none(), "{url}");
    }
}
