//! What is called, who the call comes from, and by way of which servers.

use std::net::SocketAddr;
use std::sync::Arc;

use http::header::{AUTHORIZATION, HeaderMap, HeaderName, HeaderValue};

use super::access::Principal;
use super::link::Link;
use super::methods::Method;
use crate::bank::machine::Actor;
use crate::base::error::{Result, ensure};
use crate::wire::pb;

const HOPS_HEADER: HeaderName = HeaderName::from_static("seedbank-hops");
const LEASE_HEADER: HeaderName = HeaderName::from_static("seedbank-owner-lease");
const CLIENT_HEADER: HeaderName = HeaderName::from_static("seedbank-forwarded-for");
/// A server that has just let go of a run passes calls on once more.
const MOST_HOPS: u8 = 3;

/// Each call that needs a role has an `Arc` of one among its extensions.
pub struct Origin {
    pub method: &'static Method,
    /// As it was when the call began.
    pub principal: Arc<Principal>,
    pub link: Arc<Link>,
    /// For the run's owner to check again, if the call is forwarded.
    pub authorization: Option<HeaderValue>,
    pub route: Route,
}

/// How a call got here, by its own account.
#[derive(Clone, Copy)]
pub struct Route {
    hops: u8,
    /// That of the server it was meant for. Another may answer at the same address.
    pub lease: Option<i64>,
    pub client: Option<SocketAddr>,
}

impl Origin {
    pub fn of(extensions: &http::Extensions) -> &Arc<Self> {
        extensions.get().expect("every method of ours needs a role")
    }

    /// Asks what the caller's token allows by now, since a call may outlast a reload. Returns the
    /// run's name.
    pub fn check_access<'a>(&self, run: &'a str) -> Result<&'a str> {
        let principal = self.principal.current()?;
        principal.check_method(self.method)?;
        principal.check_run(run)
    }

    /// For passing the call on to the server that holds `lease`.
    pub fn onward_headers(&self, lease: i64) -> Result<HeaderMap> {
        let Route { hops, client, .. } = self.route;
        ensure!(hops < MOST_HOPS, Unavailable, "the run is changing owners");
        let client = client.unwrap_or(self.link.peer).to_string();
        let mut headers = HeaderMap::new();
        headers.insert(HOPS_HEADER, u16::from(hops + 1).into());
        headers.insert(LEASE_HEADER, lease.into());
        headers.insert(CLIENT_HEADER, HeaderValue::try_from(client).expect("an address is ASCII"));
        headers.extend(self.authorization.clone().map(|token| (AUTHORIZATION, token)));
        Ok(headers)
    }
}

impl Actor for Origin {
    fn describe(&self) -> pb::Actor {
        let client = self.route.forwarded_for().unwrap_or(self.link.peer);
        let name =
            self.link.user.map_or_else(|| self.principal.name.clone(), |it| format!("uid {it}"));
        pb::Actor { name, address: client.to_string() }
    }
}

impl Route {
    /// The client, if another server passed its call on.
    pub fn forwarded_for(&self) -> Option<SocketAddr> {
        // A call that named another lease than ours has been refused.
        self.lease.and(self.client)
    }

    pub fn from_headers(headers: &HeaderMap) -> Self {
        let text = |name| headers.get(name)?.to_str().ok();
        Self {
            hops: text(HOPS_HEADER).and_then(|it| it.parse().ok()).unwrap_or_default(),
            lease: text(LEASE_HEADER).and_then(|it| it.parse().ok()),
            client: text(CLIENT_HEADER).and_then(|it| it.parse().ok()),
        }
    }
}
