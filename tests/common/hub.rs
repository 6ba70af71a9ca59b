//! A Hugging Face hub on loopback that answers as the real one does, with a second host that stores large files.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::time::Instant;
use std::{env, fs, thread};

use serde_json::json;
use sha1::Sha1;
use sha2::{Digest, Sha256};

/// May read gated repositories.
pub const TOKEN: &str = "hf_accepted";
/// Its account has not accepted the terms.
pub const UNACCEPTED_TOKEN: &str = "hf_unaccepted";
/// A fine-grained token that may read no gated repository.
pub const NARROW_TOKEN: &str = "hf_narrow";
/// The real hub lists 1,000 entries a page.
const PAGE: usize = 4;

pub struct Hub {
    pub endpoint: String,
    /// The second host. It serves everything that the endpoint does, and the contents of large files.
    pub storage: String,
    state: Arc<Mutex<State>>,
}

#[derive(Clone, Debug)]
pub struct Request {
    pub method: String,
    /// Without the query.
    pub path: String,
    query: String,
    pub to_storage: bool,
    pub token: Option<String>,
    pub range_start: Option<usize>,
    /// The last byte that it asks for.
    pub range_end: Option<usize>,
    pub at: Instant,
}

/// What happens in place of the right answer.
#[derive(Clone)]
pub enum Mishap {
    /// This status, with `Retry-After: 0` to keep the tests quick.
    Status(u16),
    /// 429, with this header.
    RateLimit(&'static str),
    /// This status redirects to the same path on the second host.
    Redirect(u16),
    /// The connection closes after this percentage of the body.
    Cut(usize),
    /// The body has the right length, and one wrong byte.
    Corrupt,
    IgnoreRange,
    /// The answer waits while the test holds this lock.
    Stall(Arc<Mutex<()>>),
}

#[derive(Default)]
struct State {
    endpoint: String,
    storage: String,
    repositories: HashMap<String, Repository>,
    rules: Vec<Rule>,
    requests: Vec<Request>,
}

#[derive(Default)]
struct Repository {
    /// Each branch's commit.
    branches: HashMap<String, String>,
    commits: HashMap<String, BTreeMap<String, Vec<u8>>>,
    gated: bool,
}

struct Rule {
    method: &'static str,
    path_part: String,
    times: usize,
    mishap: Mishap,
}

#[derive(Default)]
struct Reply {
    status: u16,
    headers: Vec<String>,
    body: Vec<u8>,
}

impl Hub {
    pub fn start() -> Self {
        let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [endpoint, storage] = listeners.each_ref().map(|host| format!("http://{}", host.local_addr().unwrap()));
        let state =
            Arc::new(Mutex::new(State { endpoint: endpoint.clone(), storage: storage.clone(), ..State::default() }));
        for (listener, is_storage) in listeners.into_iter().zip([false, true]) {
            let state = state.clone();
            thread::spawn(move || {
                for stream in listener.incoming() {
                    let state = state.clone();
                    thread::spawn(move || serve(stream.unwrap(), is_storage, &state));
                }
            });
        }
        Self { endpoint, storage, state }
    }

    /// Commits the files directly in `folder` to `OWNER/NAME` or `datasets/OWNER/NAME`, and moves `main` there.
    pub fn publish(&self, id: &str, folder: &Path) -> String {
        let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).filter(|path| path.is_file());
        let files = paths.map(|path| (path.file_name().unwrap().to_str().unwrap().into(), fs::read(path).unwrap()));
        self.commit(id, "main", files.collect())
    }

    /// Commits these files, by their paths, and moves `branch` there.
    pub fn commit(&self, id: &str, branch: &str, files: BTreeMap<String, Vec<u8>>) -> String {
        let mut state = self.state.lock().unwrap();
        let repository = state.repositories.entry(id.to_owned()).or_default();
        let commit = format!("{:x}", Sha1::digest(format!("{id} {}", repository.commits.len())));
        repository.commits.insert(commit.clone(), files);
        repository.branches.insert(branch.to_owned(), commit.clone());
        commit
    }

    pub fn gate(&self, id: &str) {
        self.state.lock().unwrap().repositories.get_mut(id).unwrap().gated = true;
    }

    /// Points `command` at this hub, and away from the user's own settings.
    pub fn connect<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        for (variable, _) in env::vars_os() {
            let name = variable.to_string_lossy().to_uppercase();
            if name != "HF_HOME" && (name.starts_with("HF_") || name.starts_with("HUGGING") || name.ends_with("_PROXY"))
            {
                command.env_remove(variable);
            }
        }
        command.env_remove("HF_HUB_OFFLINE").env("HF_ENDPOINT", &self.endpoint)
    }

    /// Spoils the next `times` requests with this method whose path holds `path_part`.
    pub fn spoil(&self, method: &'static str, path_part: &str, times: usize, mishap: Mishap) {
        self.state.lock().unwrap().rules.push(Rule { method, path_part: path_part.to_owned(), times, mishap });
    }

    pub fn mend(&self) {
        self.state.lock().unwrap().rules.clear();
    }

    pub fn take_requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.state.lock().unwrap().requests)
    }
}

/// SHA-256 for a large file, and git's hash for a small one.
pub fn etag(file: &str, contents: &[u8]) -> String {
    match is_large(file) {
        true => format!("{:x}", Sha256::digest(contents)),
        false => format!("{:x}", Sha1::digest([format!("blob {}\0", contents.len()).as_bytes(), contents].concat())),
    }
}

fn is_large(file: &str) -> bool {
    [".safetensors", ".parquet", ".gguf"].iter().any(|ending| file.ends_with(ending))
}

fn serve(mut stream: TcpStream, to_storage: bool, state: &Mutex<State>) {
    let Some(mut request) = read_request(&stream, to_storage) else { return };
    let (mishap, mut reply) = {
        let mut state = state.lock().unwrap();
        state.requests.push(request.clone());
        let mishap = state.take_mishap(&request);
        if matches!(mishap, Some(Mishap::IgnoreRange)) {
            request.range_start = None;
        }
        let reply = match mishap {
            Some(Mishap::Status(status)) => Reply::text(status, "An error page").with("Retry-After: 0"),
            Some(Mishap::RateLimit(header)) => Reply::text(429, "Too many requests").with(header),
            Some(Mishap::Redirect(status)) => Reply::redirect(status, &format!("{}{}", state.storage, request.path)),
            _ => state.answer(&request),
        };
        (mishap, reply)
    };
    let length = reply.body.len();
    match mishap {
        Some(Mishap::Cut(percent)) => reply.body.truncate(length * percent / 100),
        Some(Mishap::Corrupt) => reply.body[length - 1] ^= 1,
        Some(Mishap::Stall(gate)) => drop(gate.lock()),
        _ => {}
    }
    let headers: String = reply.headers.iter().map(|header| format!("{header}\r\n")).collect();
    let head =
        format!("HTTP/1.1 {} Mock\r\n{headers}Content-Length: {length}\r\nConnection: close\r\n\r\n", reply.status);
    let body = if request.method == "GET" { &reply.body[..] } else { &[] };
    // The client may have gone.
    stream.write_all(&[head.as_bytes(), body].concat()).ok();
}

fn read_request(stream: &TcpStream, to_storage: bool) -> Option<Request> {
    let lines = BufReader::new(stream).lines().map_while(Result::ok);
    let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let header = |name: &str| {
        let mut fields = head.iter().filter_map(|line| line.split_once(": "));
        fields.find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value)
    };
    let (method, target) = head.first()?.split_once(' ')?;
    let target = target.split(' ').next()?;
    let (path, query) = target.split_once('?').unwrap_or((target, ""));
    let range = header("range").and_then(|value| value.strip_prefix("bytes=")?.split_once('-'));
    Some(Request {
        method: method.to_owned(),
        path: path.to_owned(),
        query: query.to_owned(),
        to_storage,
        token: header("authorization").map(|value| value.trim_start_matches("Bearer ").to_owned()),
        range_start: range.and_then(|(first, _)| first.parse().ok()),
        range_end: range.and_then(|(_, last)| last.parse().ok()),
        at: Instant::now(),
    })
}

impl State {
    fn take_mishap(&mut self, request: &Request) -> Option<Mishap> {
        let applies = |rule: &&mut Rule| {
            let would_loop = request.to_storage && matches!(rule.mishap, Mishap::Redirect(_));
            rule.times > 0 && rule.method == request.method && request.path.contains(&rule.path_part) && !would_loop
        };
        let rule = self.rules.iter_mut().find(applies)?;
        rule.times -= 1;
        Some(rule.mishap.clone())
    }

    /// `/ID/resolve/REVISION/FILE` redirects to `/api/resolve-cache/ID/at/COMMIT/FILE` or `/xet/ID/at/COMMIT/FILE`.
    /// `/api/ID/revision/REVISION` and `/api/ID/tree/REVISION` describe a repository.
    fn answer(&self, request: &Request) -> Reply {
        let redirected = request.path.strip_prefix("/api/resolve-cache/").or(request.path.strip_prefix("/xet/"));
        let parts = redirected.map_or(request.path[1..].split_once("/resolve/"), |path| path.split_once("/at/"));
        let api = request.path.strip_prefix("/api/").filter(|_| redirected.is_none());
        let described = api.and_then(|path| path.split_once("/revision/").or(path.split_once("/tree/")));
        let Some((id, rest)) = described.or(parts) else { return Reply::text(404, "No such page") };
        let (revision, file) = rest.split_once('/').unwrap_or((rest, ""));

        let token = request.token.as_deref();
        if token.is_some_and(|token| ![TOKEN, UNACCEPTED_TOKEN, NARROW_TOKEN].contains(&token)) {
            return Reply::text(401, "").with("X-Error-Message: Invalid credentials in Authorization header");
        }
        let Some(repository) = self.repositories.get(id) else {
            return Reply::error(if token.is_some() { 404 } else { 401 }, "RepoNotFound");
        };
        // Addresses in storage are signed, and need no token. Nor does the list of a gated repository's files.
        if repository.gated && described.is_none() && !request.path.starts_with("/xet/") {
            match token {
                None => return Reply::error(401, "GatedRepo"),
                Some(UNACCEPTED_TOKEN) => return Reply::error(403, "GatedRepo"),
                Some(NARROW_TOKEN) => {
                    return Reply::text(403, "").with("X-Error-Message: Enable access to public gated repositories");
                }
                Some(_) => {}
            }
        }
        let commit = repository.branches.get(&revision.replace("%2F", "/")).map_or(revision, String::as_str);
        let Some(files) = repository.commits.get(commit) else { return Reply::error(404, "RevisionNotFound") };
        if described.is_some() {
            return self.describe(request, commit, files);
        }
        let commit_header = format!("X-Repo-Commit: {commit}");
        let Some(contents) = files.get(file) else { return Reply::error(404, "EntryNotFound").with(commit_header) };

        let etag = etag(file, contents);
        let xet_hash = format!("{:x}", Sha256::digest(&etag));
        match (redirected.is_some(), is_large(file)) {
            (false, false) => Reply::redirect(307, &format!("/api/resolve-cache/{id}/at/{commit}/{file}?etag={etag}"))
                .with(commit_header)
                .with(format!("X-Linked-Etag: \"{etag}\"")),
            (false, true) => Reply::redirect(302, &format!("{}/xet/{id}/at/{commit}/{file}?Signature=a", self.storage))
                .with(commit_header)
                .with(format!("X-Xet-Hash: {xet_hash}"))
                .with(format!("X-Linked-Etag: \"{etag}\""))
                .with(format!("X-Linked-Size: {}", contents.len())),
            (true, false) => Reply::contents(contents, request).with(commit_header).with(format!("ETag: \"{etag}\"")),
            (true, true) => Reply::contents(contents, request).with(format!("ETag: \"{xet_hash}\"")),
        }
    }

    fn describe(&self, request: &Request, commit: &str, files: &BTreeMap<String, Vec<u8>>) -> Reply {
        if request.path.contains("/revision/") {
            let siblings: Vec<_> = files.keys().map(|file| json!({"rfilename": file})).collect();
            return Reply::text(200, &json!({"sha": commit, "siblings": siblings}).to_string());
        }
        let parameter = |name| request.query.split('&').find_map(|pair| pair.strip_prefix(name));
        let folders =
            files.keys().flat_map(|file| file.match_indices('/').map(|(slash, _)| ("directory", &file[..slash])));
        let mut entries: BTreeSet<_> = folders.chain(files.keys().map(|file| ("file", file.as_str()))).collect();
        entries.retain(|(_, path)| parameter("recursive=").is_some() || !path.contains('/'));

        let start = parameter("cursor=").map_or(0, |cursor| cursor.parse().unwrap());
        let page = entries.iter().skip(start).take(PAGE).map(|(kind, path)| json!({"type": kind, "path": path}));
        let reply = Reply::text(200, &json!(page.collect::<Vec<_>>()).to_string());
        if start + PAGE >= entries.len() {
            return reply;
        }
        let recursive = parameter("recursive=").map_or(String::new(), |value| format!("recursive={value}&"));
        reply.with(format!(
            "Link: <{}{}?{recursive}cursor={}>; rel=\"next\"",
            self.endpoint,
            request.path,
            start + PAGE
        ))
    }
}

impl Reply {
    fn text(status: u16, text: &str) -> Self {
        Self { status, body: text.into(), headers: Vec::new() }
    }

    fn error(status: u16, code: &str) -> Self {
        Self::text(status, code).with(format!("X-Error-Code: {code}"))
    }

    fn redirect(status: u16, location: &str) -> Self {
        Self::text(status, &format!("Redirecting to {location}")).with(format!("Location: {location}"))
    }

    fn contents(contents: &[u8], request: &Request) -> Self {
        let size = contents.len();
        let end = request.range_end.map_or(size, |last| size.min(last + 1));
        match request.range_start {
            None => Self { status: 200, body: contents.into(), ..Self::default() },
            Some(start) if start >= size => Self::text(416, ""),
            Some(start) => Self { status: 206, body: contents[start..end].into(), ..Self::default() }
                .with(format!("Content-Range: bytes {start}-{}/{size}", end - 1)),
        }
    }

    fn with(mut self, header: impl Into<String>) -> Self {
        self.headers.push(header.into());
        self
    }
}
