//! The hub's protocol: requests, redirects, what its refusals mean, and when to try again.

use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io, thread};

use anyhow::Result;
use serde::de::DeserializeOwned;
use ureq::http::{Method, Request, Response, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::environment;
use super::name::is_commit;
use crate::console;

const MAX_REDIRECTS: usize = 10;
const MAX_RETRIES: u32 = 4;
const FIRST_BACKOFF: Duration = Duration::from_millis(500);
/// The hub counts requests over five minutes, so it has no reason to ask for more than this.
const LONGEST_WAIT: Duration = Duration::from_secs(600);

/// What the hub says of a file.
pub struct Metadata {
    pub commit: String,
    /// Names the contents: their SHA-256 for a large file, and git's hash for a small one.
    pub etag: String,
    pub size: Option<u64>,
}

#[derive(Debug)]
pub enum Fault {
    Status(Status),
    /// No answer, or one that broke off.
    Network(String),
    /// An answer that a hub would not give.
    Protocol(String),
    Cache(io::Error),
}

#[derive(Debug)]
pub struct Status {
    pub code: u16,
    /// `X-Error-Code`, such as `GatedRepo`.
    pub error: Option<String>,
    message: Option<String>,
    retry_after: Option<Duration>,
}

/// The bytes from `first` to `last`, or to the file's end.
#[derive(Clone, Copy, PartialEq)]
pub struct ByteRange {
    pub first: u64,
    pub last: Option<u64>,
}

impl ByteRange {
    const ALL: Self = Self { first: 0, last: None };
}

#[derive(Clone)]
pub struct Client {
    agent: Agent,
    endpoint: Uri,
    token: Option<String>,
}

impl Client {
    /// Certificates are first read by the first HTTPS request, so a cached model needs none.
    pub fn new() -> Result<Self> {
        #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but aws-lc is a large C library to build")]
        let crypto = Arc::new(rustls::crypto::ring::default_provider());
        let tls =
            TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).unversioned_rustls_crypto_provider(crypto);
        // Redirects are followed here, because the hub puts a file's metadata on the redirect itself.
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("grpo/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .max_redirects(0);
        Ok(Self { agent: config.build().new_agent(), endpoint: environment::endpoint()?, token: environment::token()? })
    }

    pub fn has_token(&self) -> bool {
        self.token.is_some()
    }

    pub fn metadata(&self, path: &str) -> Result<Metadata, Fault> {
        let responses = self.follow(Method::HEAD, path, ByteRange::ALL, environment::metadata_timeout())?;
        let first = |name| responses.iter().find_map(|response| header(response, name));
        // On a redirect, `ETag` and `Content-Length` describe the redirect's own text.
        let of_file = |name| header(responses.last().filter(|last| last.status().is_success())?, name);
        let missing = |name| Fault::Protocol(format!("its answer has no valid {name}, so it may be no hub"));

        let commit = first("x-repo-commit").filter(|text| is_commit(text)).ok_or_else(|| missing("X-Repo-Commit"))?;
        let etag = first("x-linked-etag").or_else(|| of_file("etag")).unwrap_or_default();
        let etag = etag.trim_start_matches("W/").trim_matches('"');
        if etag.is_empty() || etag.starts_with('.') || etag.contains('/') {
            return Err(missing("ETag"));
        }
        let size = first("x-linked-size").or_else(|| of_file("content-length")).and_then(|size| size.parse().ok());
        Ok(Metadata { commit: commit.to_owned(), etag: etag.to_owned(), size })
    }

    /// A part of the file, and the offset at which it does start: a server may ignore the range.
    pub fn contents(&self, path: &str, range: ByteRange) -> Result<(impl io::Read + use<>, u64), Fault> {
        let mut responses = self.follow(Method::GET, path, range, environment::download_timeout())?;
        let response = responses.pop().expect("there is at least one response");
        let start = if response.status() == 206 { range.first } else { 0 };
        Ok((response.into_body().into_reader(), start))
    }

    /// An answer of the API, and the query of its next page. The link's host is ignored, as mirrors leave it the hub's.
    pub fn json<T: DeserializeOwned>(&self, path: &str) -> Result<(T, Option<String>), Fault> {
        let mut responses = self.follow(Method::GET, path, ByteRange::ALL, environment::metadata_timeout())?;
        let response = responses.pop().expect("there is at least one response");
        let next = header(&response, "link").and_then(|links| {
            let link = links.split('<').find(|link| link.contains("rel=\"next\""))?;
            Some(link.split_once('>')?.0.split_once('?')?.1.to_owned())
        });
        match serde_json::from_reader(io::BufReader::new(response.into_body().into_reader())) {
            Ok(answer) => Ok((answer, next)),
            Err(error) if error.is_io() => Err(Fault::Network(error.to_string())),
            Err(error) => Err(Fault::Protocol(format!("its answer is not the JSON that a hub gives: {error}"))),
        }
    }

    /// Every response on the way to the file.
    fn follow(
        &self,
        method: Method,
        path: &str,
        range: ByteRange,
        timeout: Duration,
    ) -> Result<Vec<Response<Body>>, Fault> {
        let mut url = format!("{}{path}", self.endpoint.to_string().trim_end_matches('/'));
        let mut responses = Vec::new();
        while responses.len() <= MAX_REDIRECTS {
            let uri = url.parse().map_err(|_| Fault::Protocol("it redirects to an invalid address".to_owned()))?;
            let response = self.send(&method, &uri, range, timeout)?;
            // A large file's redirect says all that HEAD asks, so its storage server is left alone.
            let is_described = method == Method::HEAD && header(&response, "x-linked-size").is_some();
            let next = match (response.status().as_u16(), header(&response, "location")) {
                (200 | 206, _) => None,
                (301..=308, _) if is_described => None,
                (301..=308, Some(location)) => Some(resolve(&uri, location)),
                _ => return Err(Fault::Status(Status::of(&response))),
            };
            responses.push(response);
            match next {
                Some(next) => url = next,
                None => return Ok(responses),
            }
        }
        Err(Fault::Protocol(format!("it redirects more than {MAX_REDIRECTS} times")))
    }

    fn send(&self, method: &Method, uri: &Uri, range: ByteRange, timeout: Duration) -> Result<Response<Body>, Fault> {
        let mut request = Request::builder().method(method).uri(uri).header("accept-encoding", "identity");
        if range != ByteRange::ALL {
            let last = range.last.map_or(String::new(), |last| last.to_string());
            request = request.header("range", format!("bytes={}-{last}", range.first));
        }
        if let Some(token) = self.token.as_ref().filter(|_| may_see_token(&self.endpoint, uri)) {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        let request = request.body(()).map_err(|error| Fault::Protocol(error.to_string()))?;
        let limit = Some(timeout);
        let config = self.agent.configure_request(request);
        let request = config.timeout_resolve(limit).timeout_connect(limit).timeout_per_read(limit).build();
        // A firewall may pass the hub and block the host that stores its large files.
        let host = uri.host().unwrap_or_default();
        self.agent.run(request).map_err(|error| match error {
            ureq::Error::Timeout(_) => Fault::Network(format!("{host}: no answer for {} s", timeout.as_secs())),
            ureq::Error::Io(error) => Fault::Network(format!("{host}: {error}")),
            ureq::Error::Rustls(error) => Fault::Protocol(format!("{error}; SSL_CERT_FILE names the CA certificates")),
            error => Fault::Network(format!("{host}: {error}")),
        })
    }
}

fn header<'response>(response: &'response Response<Body>, name: &str) -> Option<&'response str> {
    response.headers().get(name)?.to_str().ok()
}

fn may_see_token(endpoint: &Uri, uri: &Uri) -> bool {
    uri.authority() == endpoint.authority() && (uri.scheme() == endpoint.scheme() || uri.scheme_str() == Some("https"))
}

/// The address that a `Location` header means, in an answer from `base`.
fn resolve(base: &Uri, location: &str) -> String {
    let scheme = base.scheme_str().unwrap_or("https");
    let host = base.authority().map_or("", |authority| authority.as_str());
    if location.starts_with("http://") || location.starts_with("https://") {
        location.to_owned()
    } else if location.starts_with("//") {
        format!("{scheme}:{location}")
    } else if location.starts_with('/') {
        format!("{scheme}://{host}{location}")
    } else {
        let (folder, _) = base.path().rsplit_once('/').unwrap_or_default();
        format!("{scheme}://{host}{folder}/{location}")
    }
}

impl Status {
    fn of(response: &Response<Body>) -> Self {
        // The hub's own form is `RateLimit: "resolvers";r=0;t=SECONDS`.
        let reset = || header(response, "ratelimit")?.split(';').find_map(|part| part.trim().strip_prefix("t="));
        let wait = header(response, "retry-after").or_else(|| reset().filter(|_| response.status() == 429));
        Self {
            code: response.status().as_u16(),
            error: header(response, "x-error-code").map(str::to_owned),
            message: header(response, "x-error-message").map(str::to_owned),
            retry_after: wait.and_then(|seconds| seconds.parse().ok()).map(Duration::from_secs),
        }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Status(Status { code, message, retry_after, .. }) => {
                write!(formatter, "the hub answers {code}")?;
                if let Some(message) = message {
                    write!(formatter, " ({message})")?;
                }
                match retry_after.filter(|&wait| wait > LONGEST_WAIT) {
                    Some(wait) => write!(formatter, " and asks to wait {} s", wait.as_secs()),
                    None => Ok(()),
                }
            }
            Self::Network(cause) => write!(formatter, "the hub is unreachable ({cause})"),
            Self::Protocol(cause) => write!(formatter, "the hub cannot be used ({cause})"),
            Self::Cache(error) => write!(formatter, "the cache cannot be written ({error})"),
        }
    }
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        Self::Cache(error)
    }
}

/// Exponential backoff over the failures of one request.
#[derive(Default)]
pub struct Backoff {
    retries: u32,
}

impl Backoff {
    /// Sleeps until the next attempt is due, or hands back a fault that waiting will not mend.
    pub fn wait(&mut self, file: &str, fault: Fault) -> Result<(), Fault> {
        let asked = match &fault {
            Fault::Status(status) if matches!(status.code, 408 | 429 | 500..) => status.retry_after,
            Fault::Network(_) => None,
            _ => return Err(fault),
        };
        let wait = asked.unwrap_or(FIRST_BACKOFF * (1 << self.retries));
        if self.retries == MAX_RETRIES || wait > LONGEST_WAIT {
            return Err(fault);
        }
        console::note(format!("{file}: {fault}; trying again in {} s", wait.as_secs_f32()));
        thread::sleep(wait);
        self.retries += 1;
        Ok(())
    }
}

#[test]
fn the_token_follows_a_redirect_only_within_the_endpoint() {
    let endpoint: Uri = "https://hub.test/mirror".parse().unwrap();
    let base = "https://hub.test/mirror/o/n?x=1".parse().unwrap();
    for (location, address, with_token) in [
        ("/api/a?to=https://b", "https://hub.test/api/a?to=https://b", true),
        ("m", "https://hub.test/mirror/o/m", true),
        ("https://hub.test/a", "https://hub.test/a", true),
        ("http://hub.test/a", "http://hub.test/a", false),
        ("https://hub.test:8443/a", "https://hub.test:8443/a", false),
        ("//cdn.hub.test/a", "https://cdn.hub.test/a", false),
    ] {
        assert_eq!(resolve(&base, location), address);
        assert_eq!(may_see_token(&endpoint, &address.parse().unwrap()), with_token, "{address}");
    }
}
