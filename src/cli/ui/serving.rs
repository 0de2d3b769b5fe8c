//! HTTP: who may ask, and which page answers.

use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::Arc;

use axum::Router;
use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, Request, State};
use axum::middleware::{self, Next};
use axum::response::{Html, IntoResponse, Response};
use axum::routing::{MethodRouter, get};
use http::StatusCode;
use http::header::{self, HeaderValue};
use http::uri::Authority;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use rustix::process::geteuid;
use serde::de::DeserializeOwned;

use super::html::{self, Page};
use super::{Site, compare_page, job_page, list_pages, run_page};
use crate::base::error::{ErrorKind, Result, error};
use crate::server::{Listener, user_behind};

/// Nothing is loaded from elsewhere, and no text of a user's can run.
const POLICY: &str = "default-src 'none'; style-src 'self'; script-src 'self'; connect-src 'self'; \
                      img-src data:; form-action 'self'; base-uri 'none'; frame-ancestors 'none'";

/// What is known of a connection.
#[derive(Clone, Copy)]
struct Visitor {
    is_our_user: bool,
    own_address: IpAddr,
}

pub async fn serve(listener: Listener, site: Site) -> Infallible {
    let (routes, own_address) = (routes(site.into()), listener.address.ip());
    loop {
        let ((socket, _), routes) = (listener.accept().await, routes.clone());
        tokio::spawn(async move {
            let is_our_user = user_behind(&socket).await == Some(geteuid().as_raw());
            let guard = middleware::from_fn_with_state(Visitor { is_our_user, own_address }, guard);
            let service = TowerToHyperService::new(routes.layer(guard));
            let mut http = http1::Builder::new();
            _ = http.timer(TokioTimer::new()).serve_connection(TokioIo::new(socket), service).await;
        });
    }
}

fn routes(site: Arc<Site>) -> Router {
    let file = |kind: &'static str, text: &'static str| {
        get(move || async move { ([(header::CONTENT_TYPE, kind)], text) })
    };
    let absent = async |State(site): State<Arc<Site>>| {
        answer(&site, Err(error!(NotFound, "there is no such page")))
    };
    Router::new()
        .route("/", page(list_pages::home))
        .route("/events", page(list_pages::events))
        .route("/deleted", page(list_pages::deleted))
        .route("/run", page(run_page::show))
        .route("/job", page(job_page::show))
        .route("/compare", page(compare_page::show))
        .route("/style.css", file("text/css; charset=utf-8", include_str!("style.css")))
        .route("/live.js", file("text/javascript; charset=utf-8", include_str!("live.js")))
        .fallback(absent)
        .with_state(site)
}

fn page<Q, F>(show: fn(Arc<Site>, Q) -> F) -> MethodRouter<Arc<Site>>
where
    Q: DeserializeOwned + Send + 'static,
    F: Future<Output = Result<Page>> + Send + 'static,
{
    get(move |State(site): State<Arc<Site>>, query: Result<Query<Q>, QueryRejection>| async move {
        let outcome = match query {
            Ok(Query(query)) => show(site.clone(), query).await,
            Err(cause) => Err(error!(InvalidArgument, "{}", cause.body_text())),
        };
        answer(&site, outcome)
    })
}

fn answer(site: &Site, outcome: Result<Page>) -> Response {
    let (status, page) = match outcome {
        Ok(page) => (StatusCode::OK, page),
        Err(cause) => {
            let (status, title) = match cause.kind() {
                ErrorKind::NotFound => (StatusCode::NOT_FOUND, "Not found"),
                ErrorKind::InvalidArgument => (StatusCode::BAD_REQUEST, "Not understood"),
                kind if kind.is_about_access() => (StatusCode::FORBIDDEN, "The server refuses"),
                kind if kind.is_passing() => {
                    (StatusCode::SERVICE_UNAVAILABLE, "The server is away")
                }
                _ => (StatusCode::INTERNAL_SERVER_ERROR, "This cannot be read"),
            };
            (status, html::failure(title, &cause))
        }
    };
    (status, Html(html::document(site, page).into_string())).into_response()
}

/// Another site's page can make a browser call this port, but only under that site's host name.
async fn guard(State(visitor): State<Visitor>, request: Request, next: Next) -> Response {
    let named = request.headers().get(header::HOST).map(|it| Authority::try_from(it.as_bytes()));
    let is_our_name = named.and_then(Result::ok).is_some_and(|it| {
        let address = it.host().trim_matches(['[', ']']).parse();
        it.host().eq_ignore_ascii_case("localhost") || address == Ok(visitor.own_address)
    });
    let mut response = match (visitor.is_our_user, is_our_name) {
        (true, true) => next.run(request).await,
        (false, _) => refusal("These pages are only for the user who started `seedbank ui`.\n"),
        (_, false) => {
            refusal("These pages answer only as localhost, or under their own address.\n")
        }
    };
    let headers = [
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    response.headers_mut().extend(headers.map(|(name, it)| (name, HeaderValue::from_static(it))));
    response
}

fn refusal(text: &'static str) -> Response {
    (StatusCode::FORBIDDEN, text).into_response()
}
