//! Answers one HTTP request: its key, its path and its body.

use std::collections::HashMap;
use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Mutex;
use std::task::{Context, Poll};
use std::time::Instant;

use http_body_util::{BodyExt, Either, Full};
use hyper::body::{Body, Bytes, Frame, Incoming};
use hyper::header::{AUTHORIZATION, CONTENT_TYPE, HOST, HeaderMap, HeaderValue};
use hyper::{Method, Request, Response, StatusCode};
use serde_json::{Value, json};
use tokio::sync::mpsc::{self, UnboundedReceiver};

use super::response::{Piece, Responder, now};
use super::{Access, ApiError, Call, ChatRequest};

const LARGEST_BODY: usize = 8 << 20;
/// Most clients read no response until they have sent all, so a body is read this far before it is refused.
const LARGEST_DRAINED_BODY: usize = 256 << 20;

type Answer = Response<Either<Full<Bytes>, Events>>;

pub struct Routes {
    pub model: String,
    pub access: Access,
    /// Each key's ticket.
    pub keys: Mutex<HashMap<String, u64>>,
    pub deliver: Box<dyn Fn(Call) + Send + Sync>,
}

impl Routes {
    pub async fn answer(&self, request: Request<Incoming>) -> Answer {
        self.route(request).await.unwrap_or_else(|error| json_answer(error.status, &error.to_json()))
    }

    async fn route(&self, request: Request<Incoming>) -> Result<Answer, ApiError> {
        let (head, body) = request.into_parts();
        let body = read(body).await;
        let ticket = self.authorize(&head.headers)?;
        match (head.uri.path(), head.method) {
            ("/v1/chat/completions", Method::POST) => self.complete(ticket, ChatRequest::parse(&body?)?).await,
            ("/v1/models", Method::GET) => {
                let model = json!({"id": self.model, "object": "model", "created": now(), "owned_by": "grpo"});
                Ok(json_answer(StatusCode::OK, &json!({"object": "list", "data": [model]})))
            }
            (path, _) => {
                let is_known = matches!(path, "/v1/chat/completions" | "/v1/models");
                let status = if is_known { StatusCode::METHOD_NOT_ALLOWED } else { StatusCode::NOT_FOUND };
                Err(ApiError::new(status, "unknown_url", "there are POST /v1/chat/completions and GET /v1/models"))
            }
        }
    }

    fn authorize(&self, headers: &HeaderMap) -> Result<Option<u64>, ApiError> {
        let header = |name| headers.get(name).and_then(|value| value.to_str().ok());
        match self.access {
            Access::ByKey => {
                let given = header(AUTHORIZATION).and_then(|value| value.split_once(' '));
                let key = given.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, key)| key.trim());
                let ticket = key.and_then(|key| self.keys.lock().expect("no holder panics").get(key).copied());
                ticket.map(Some).ok_or_else(ApiError::wrong_key)
            }
            // A web page can reach this machine through a name of its own that resolves to it.
            Access::Local => match header(HOST).and_then(|host| host.split(':').next()) {
                None | Some("127.0.0.1" | "localhost") => Ok(None),
                _ => Err(ApiError::new(StatusCode::FORBIDDEN, "wrong_host", "the host must be 127.0.0.1 or localhost")),
            },
        }
    }

    async fn complete(&self, ticket: Option<u64>, request: ChatRequest) -> Result<Answer, ApiError> {
        let (pieces, mut rest) = mpsc::unbounded_channel();
        let responder = Responder::new(pieces, &request, &self.model);
        (self.deliver)(Call { ticket, request, responder, arrived: Instant::now() });
        match rest.recv().await {
            Some(Piece::Refusal(error)) => Err(error),
            Some(Piece::Whole(body)) => Ok(json_answer(StatusCode::OK, &body)),
            Some(Piece::Event(first)) => {
                let mut answer = Response::new(Either::Right(Events { first: Some(first), rest }));
                answer.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("text/event-stream"));
                Ok(answer)
            }
            None => {
                Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "stopped", "the model stopped before it replied"))
            }
        }
    }
}

async fn read(mut body: Incoming) -> Result<Vec<u8>, ApiError> {
    let declared = body.size_hint().lower() as usize;
    let mut received = 0;
    let mut kept = Vec::new();
    while declared.max(received) <= LARGEST_DRAINED_BODY
        && let Some(frame) = body.frame().await
    {
        let frame = frame.map_err(|error| ApiError::invalid(format!("the body cannot be read: {error}")))?;
        let data = frame.into_data().unwrap_or_default();
        received += data.len();
        if received <= LARGEST_BODY {
            kept.extend_from_slice(&data);
        }
    }
    if declared.max(received) > LARGEST_BODY {
        let message = format!("the body has more than {LARGEST_BODY} bytes");
        return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", message));
    }
    Ok(kept)
}

fn json_answer(status: StatusCode, body: &Value) -> Answer {
    let mut answer = Response::new(Either::Left(body.to_string().into()));
    *answer.status_mut() = status;
    answer.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    answer
}

/// A body of server-sent events, which ends when its `Responder` is dropped.
pub struct Events {
    first: Option<String>,
    rest: UnboundedReceiver<Piece>,
}

impl Body for Events {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        let piece = match self.first.take() {
            Some(first) => Poll::Ready(Some(Piece::Event(first))),
            None => self.rest.poll_recv(context),
        };
        piece.map(|piece| {
            let data = match piece? {
                Piece::Event(data) => data,
                Piece::Whole(body) => body.to_string(),
                Piece::Refusal(error) => error.to_json().to_string(),
            };
            Some(Ok(Frame::data(format!("data: {data}\n\n").into())))
        })
    }
}
