//! The tokens and the certificates, which can be read again while the server runs.

use std::sync::Arc;

use rustix::process::geteuid;
use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;

use super::Settings;
use super::access::Tokens;
use crate::base::error::Result;

#[derive(Default)]
pub struct Credentials {
    /// The only user who may call, on a server that has no other way to know its callers.
    pub owner: Option<u32>,
    pub tokens: Option<Tokens>,
    pub tls: Option<TlsAcceptor>,
}

pub type Current = watch::Receiver<Credentials>;

impl Credentials {
    pub fn load(settings: &Settings) -> Result<Self> {
        Ok(Self {
            owner: settings.is_private().then(|| geteuid().as_raw()),
            tokens: settings.tokens.as_deref().map(Tokens::load).transpose()?,
            tls: settings.tls()?.map(|config| TlsAcceptor::from(Arc::new(config))),
        })
    }

    /// For a port that is open to all.
    pub fn none() -> Current {
        watch::channel(Self::default()).1
    }

    /// All of them or none.
    pub fn reload(settings: &Settings, current: &watch::Sender<Self>) {
        match Self::load(settings) {
            Ok(new) => {
                current.send_replace(new);
                tracing::info!("reloaded the tokens and certificates");
            }
            Err(cause) => tracing::error!(%cause, "keeping the old tokens and certificates"),
        }
    }
}
