//! OpenAI's chat completions on 127.0.0.1. A thread speaks HTTP, and hands each sound request to the engine's owner.

mod pending;
mod request;
mod response;
mod routes;
mod serve;

use std::convert::Infallible;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::oneshot;

pub use pending::{Pending, Refused, Rules};
pub use request::{ApiError, ChatRequest};
pub use serve::{Defaults, serve};

use crate::error::bad_input;
use response::Responder;
use routes::Routes;

/// A step's episodes all connect at once.
const BACKLOG: u32 = 4096;
/// The usual limit of 1,024 open files is too few for as many connections. Agents inherit this one.
const OPEN_FILES: u64 = 1 << 16;
const PAUSE_AFTER_FAILED_ACCEPT: Duration = Duration::from_millis(20);

#[derive(Clone, Copy)]
pub enum Access {
    /// With a key from `Endpoint::grant`.
    ByKey,
    /// For any program on this machine.
    Local,
}

/// A request that waits for its reply.
pub struct Call {
    /// What its key was granted for.
    pub ticket: Option<u64>,
    pub request: ChatRequest,
    pub responder: Responder,
    pub arrived: Instant,
}

/// It listens until it is dropped.
pub struct Endpoint {
    pub base_url: String,
    routes: Arc<Routes>,
    /// The thread ends when the sender is dropped.
    server: Option<(oneshot::Sender<Infallible>, JoinHandle<()>)>,
}

impl Endpoint {
    /// Port 0 takes a free one.
    pub fn start(
        port: u16,
        model: &str,
        access: Access,
        deliver: impl Fn(Call) + Send + Sync + 'static,
    ) -> Result<Self> {
        rlimit::increase_nofile_limit(OPEN_FILES).context("cannot raise the limit on open files")?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let listener = runtime.block_on(async { listen(port) });
        let listener = listener.map_err(|error| bad_input!("cannot listen on port {port} of 127.0.0.1: {error}"))?;
        let base_url = format!("http://{}/v1", listener.local_addr()?);
        let routes =
            Arc::new(Routes { model: model.into(), access, keys: Default::default(), deliver: Box::new(deliver) });
        runtime.spawn(accept(listener, Arc::clone(&routes)));
        let (stop, stopped) = oneshot::channel();
        let thread = thread::spawn(move || drop(runtime.block_on(stopped)));
        Ok(Self { base_url, routes, server: Some((stop, thread)) })
    }

    /// A new random key, whose requests carry `ticket`.
    pub fn grant(&self, ticket: u64) -> String {
        let key = format!("grpo-{:032x}", rand::random::<u128>());
        self.routes.keys.lock().expect("no holder panics").insert(key.clone(), ticket);
        key
    }

    pub fn revoke(&self, key: &str) {
        self.routes.keys.lock().expect("no holder panics").remove(key);
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.server.take() {
            drop(stop);
            thread.join().ok();
        }
    }
}

fn listen(port: u16) -> std::io::Result<TcpListener> {
    let socket = TcpSocket::new_v4()?;
    socket.set_reuseaddr(true)?;
    socket.bind((Ipv4Addr::LOCALHOST, port).into())?;
    socket.listen(BACKLOG)
}

async fn accept(listener: TcpListener, routes: Arc<Routes>) {
    loop {
        // Out of files, most likely, until other connections close.
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(PAUSE_AFTER_FAILED_ACCEPT).await;
            continue;
        };
        stream.set_nodelay(true).ok();
        let routes = Arc::clone(&routes);
        tokio::spawn(async move {
            let service = service_fn(|request| async { Ok::<_, Infallible>(routes.answer(request).await) });
            // A connection that breaks is its client's loss alone.
            http1::Builder::new().serve_connection(TokioIo::new(stream), service).await.ok();
        });
    }
}
