//! The tokens and the certificates, which can be read again while the server runs.

use std::sync::Arc;

use jiff::Timestamp;
use rustix::process::geteuid;
use tokio::sync::watch;
use tokio_rustls::rustls::ClientConfig;
use tonic::transport::ClientTlsConfig;
use tracing::field::display;

use super::access::Tokens;
use super::metrics::Metrics;
use super::{Settings, validity};
use crate::base::error::Result;
use crate::wire::tls::{self, Identity, ServerTls};

#[derive(Default)]
pub struct Credentials {
    /// The only user who may call, on a server that has no other way to know its callers.
    pub owner: Option<u32>,
    pub tokens: Option<Tokens>,
    pub tls: Option<ServerTls>,
    /// A server shows the others its own certificate, if they ask for one.
    #[cfg_attr(not(feature = "etcd"), allow(dead_code))]
    pub peer_tls: Option<Arc<ClientConfig>>,
    #[cfg_attr(not(feature = "etcd"), allow(dead_code))]
    pub etcd_tls: Option<ClientTlsConfig>,
    /// When the first of the certificates that this server shows will expire.
    pub expiry: Option<Timestamp>,
}

pub type Current = watch::Receiver<Credentials>;

impl Credentials {
    pub fn load(settings: &Settings) -> Result<Self> {
        let tokens = settings.tokens.as_deref().map(Tokens::load).transpose()?;
        let own = settings.identity()?.map(Identity::load).transpose()?;
        let for_etcd = settings.etcd.identity()?.map(Identity::load).transpose()?;
        let ends: Vec<_> =
            own.iter().chain(&for_etcd).map(validity::expiry).collect::<Result<_>>()?;
        let serving = |keys| tls::for_server(keys, settings.tls_client_ca.as_deref());
        let forwarding = |keys| tls::for_client(settings.peer_ca(), Some(keys)).map(Arc::new);
        let storing = || tls::for_etcd(settings.etcd.ca.as_deref(), for_etcd.as_ref());
        let is_cluster = !settings.etcd.urls.is_empty();
        Ok(Self {
            owner: settings.is_private().then(|| geteuid().as_raw()),
            tokens,
            tls: own.as_ref().map(serving).transpose()?,
            peer_tls: own.as_ref().filter(|_| is_cluster).map(forwarding).transpose()?,
            etcd_tls: settings.etcd.uses_tls().then(storing).transpose()?,
            expiry: ends.into_iter().flatten().min(),
        })
    }

    /// For a port that is open to all.
    pub fn none() -> Current {
        watch::channel(Self::default()).1
    }

    /// All of them or none.
    pub fn reload(settings: &Settings, current: &watch::Sender<Self>, metrics: &Metrics) {
        let loaded = Self::load(settings);
        metrics.reload_failed.set(loaded.is_err().into());
        let mut new = match loaded {
            Ok(new) => new,
            Err(cause) => return tracing::error!(%cause, "keeping the old tokens and certificates"),
        };
        new.export_expiry(metrics);
        let certificate_expires = new.expiry.map(display);
        current.send_modify(|old| {
            if let (Some(new), Some(old)) = (&mut new.tokens, &old.tokens) {
                new.succeed(old);
            }
            *old = new;
        });
        tracing::info!(certificate_expires, "reloaded the tokens and certificates");
    }

    pub fn export_expiry(&self, metrics: &Metrics) {
        metrics.certificate_expiry.set(self.expiry.map_or(f64::NAN, |it| it.as_second() as f64));
    }
}
