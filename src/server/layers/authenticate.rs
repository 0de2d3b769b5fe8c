//! Finds out who is calling, and refuses a method above their role. Which run they reach is
//! checked where the run is known, by [`Call`](crate::server::calls::Call).

use std::sync::{Arc, LazyLock};

use http::HeaderValue;
use http::header::AUTHORIZATION;

use crate::base::error::{Result, bail, ensure};
use crate::server::access::{Principal, Tokens};
use crate::server::credentials;
use crate::server::link::Link;
use crate::server::methods::Method;
use crate::server::origin::{Origin, Route};
use crate::wire::PURPOSE_HEADER;

pub fn authenticate<B>(
    credentials: &credentials::Current,
    method: &'static Method,
    link: &Arc<Link>,
    request: &mut http::Request<B>,
) -> Result<()> {
    let mut authorization = request.headers_mut().remove(AUTHORIZATION);
    authorization.iter_mut().for_each(|value| value.set_sensitive(true));
    if method.role.is_none() {
        return Ok(());
    }
    let credentials = credentials.borrow();
    credentials.owner.map_or(Ok(()), |owner| check_user(link, owner))?;
    let principal = match &credentials.tokens {
        Some(tokens) => bearer(tokens, authorization.as_ref())?,
        None => without_token(link),
    };
    let purpose = request.headers().get(PURPOSE_HEADER).and_then(|it| Method::named(it.as_bytes()));
    purpose.into_iter().chain([method]).try_for_each(|it| principal.check_method(it))?;
    let (link, route) = (link.clone(), Route::from_headers(request.headers()));
    request.extensions_mut().insert(Arc::new(Origin {
        method,
        principal,
        link,
        authorization,
        route,
    }));
    Ok(())
}

fn check_user(link: &Link, owner: u32) -> Result<()> {
    const REMEDY: &str = "to let others in, start it with --tokens or --allow-unauthenticated";
    let Some(user) = link.user else {
        bail!(
            Unauthenticated,
            "this server is only for the user who started it, and the kernel does not say who is \
             calling; {REMEDY}"
        );
    };
    ensure!(
        user == owner,
        PermissionDenied,
        "this server is only for the user who started it, uid {owner}, and the caller is uid \
         {user}; {REMEDY}"
    );
    Ok(())
}

fn bearer(tokens: &Tokens, header: Option<&HeaderValue>) -> Result<Arc<Principal>> {
    let parts = header.and_then(|value| value.to_str().ok()?.split_once(' '));
    let (scheme, secret) = parts.unwrap_or_default();
    ensure!(
        scheme.eq_ignore_ascii_case("bearer"),
        Unauthenticated,
        "this server needs a token: set SEEDBANK_TOKEN, or send \"authorization: Bearer TOKEN\""
    );
    tokens.find(secret.trim())
}

fn without_token(link: &Link) -> Arc<Principal> {
    static ANONYMOUS: LazyLock<Arc<Principal>> =
        LazyLock::new(|| Principal::unrestricted("anonymous".to_owned()).into());
    match &link.certificate {
        Some(hash) => Principal::unrestricted(format!("certificate {hash}")).into(),
        None => ANONYMOUS.clone(),
    }
}
