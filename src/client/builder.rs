//! A client's settings.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use std::{env, fmt};

use super::Client;
use super::bearer::Bearer;
use super::connection::Connection;
use crate::base::error::Result;
use crate::wire::tls::Identity;
use crate::wire::{Connector, Target};

/// What the server's switches take for true as well.
const ON: [&str; 6] = ["1", "true", "t", "yes", "y", "on"];

/// Settings for a [`Client`]. Files are read when it connects, and may be replaced later: it reads
/// its token file again when a server refuses the token, and its certificates for each connection.
#[derive(Clone, Debug)]
#[must_use]
pub struct ClientBuilder {
    timeout: Duration,
    token: Option<Token>,
    ca_cert: Option<PathBuf>,
    client_cert: Option<PathBuf>,
    client_key: Option<PathBuf>,
    pinned: Option<String>,
    allows_plaintext: bool,
}

#[derive(Clone)]
enum Token {
    Given(String),
    InFile(PathBuf),
}

impl ClientBuilder {
    pub(super) fn new() -> Self {
        let (token, ca_cert, client_cert, client_key, pinned, allows_plaintext) =
            Default::default();
        let timeout = Duration::from_secs(60);
        Self { timeout, token, ca_cert, client_cert, client_key, pinned, allows_plaintext }
    }

    /// How long a call keeps trying before it fails as
    /// [`Unavailable`](crate::ErrorKind::Unavailable). The default, 60 seconds, rides out a
    /// restart.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// The bearer token to send with every call.
    pub fn token(self, token: impl Into<String>) -> Self {
        Self { token: Some(Token::Given(token.into())), ..self }
    }

    /// A file that holds the token, and nothing else.
    pub fn token_file(self, path: impl Into<PathBuf>) -> Self {
        Self { token: Some(Token::InFile(path.into())), ..self }
    }

    /// Uses TLS, and trusts the authorities in this PEM file instead of the system's.
    pub fn ca_cert(self, path: impl Into<PathBuf>) -> Self {
        Self { ca_cert: Some(path.into()), ..self }
    }

    /// Uses TLS, and shows the certificate in this PEM file. It needs a
    /// [`client_key`](Self::client_key).
    pub fn client_cert(self, path: impl Into<PathBuf>) -> Self {
        Self { client_cert: Some(path.into()), ..self }
    }

    /// The PEM file with the private key of the client's certificate.
    pub fn client_key(self, path: impl Into<PathBuf>) -> Self {
        Self { client_key: Some(path.into()), ..self }
    }

    /// Lets the token go to another host without TLS, which is otherwise refused.
    pub fn allow_plaintext(self) -> Self {
        Self { allows_plaintext: true, ..self }
    }

    /// For the server inside a Python job, whose members are handed its PEM certificate.
    #[doc(hidden)]
    pub fn pinned(self, certificate: impl Into<String>) -> Self {
        Self { pinned: Some(certificate.into()), ..self }
    }

    /// Takes whichever credentials have not been set from `SEEDBANK_TOKEN`, `SEEDBANK_TOKEN_FILE`,
    /// `SEEDBANK_CA_CERT`, `SEEDBANK_CLIENT_CERT` and `SEEDBANK_CLIENT_KEY`. An empty one is unset.
    /// `SEEDBANK_ALLOW_PLAINTEXT=1` stands for [`allow_plaintext`](Self::allow_plaintext).
    pub fn credentials_from_env(self) -> Self {
        let variable = |name| env::var_os(name).filter(|value| !value.is_empty());
        let path = |name| variable(name).map(PathBuf::from);
        let given = variable("SEEDBANK_TOKEN").map(|it| Token::Given(it.to_string_lossy().into()));
        let is_on = |name| {
            variable(name).is_some_and(|value| ON.iter().any(|it| value.eq_ignore_ascii_case(it)))
        };
        Self {
            allows_plaintext: self.allows_plaintext || is_on("SEEDBANK_ALLOW_PLAINTEXT"),
            token: self.token.or(given).or(path("SEEDBANK_TOKEN_FILE").map(Token::InFile)),
            ca_cert: self.ca_cert.or(path("SEEDBANK_CA_CERT")),
            client_cert: self.client_cert.or(path("SEEDBANK_CLIENT_CERT")),
            client_key: self.client_key.or(path("SEEDBANK_CLIENT_KEY")),
            ..self
        }
    }

    /// Connects to `host:port`, `http://host:port` or `https://host:port`, or to the first that
    /// answers of several separated by commas. Unlike later calls, this fails at once if none does.
    pub async fn connect(self, endpoints: &str) -> Result<Client> {
        let client = self.connect_lazily(endpoints)?;
        client.connection.probe(false).await?;
        Ok(client)
    }

    /// Like [`connect`](Self::connect), but leaves reaching a server to the first call.
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime.
    pub fn connect_lazily(self, endpoints: &str) -> Result<Client> {
        let (tls, bearer) = (self.tls()?, Arc::new(self.bearer()?));
        let server = |address| {
            let target = Target::new(address, tls.as_ref())?;
            if self.token.is_some() && !self.allows_plaintext {
                target.check_fit_for_tokens()?;
            }
            Ok((address, target))
        };
        let servers = endpoints.split(',').map(str::trim).map(server).collect::<Result<_>>()?;
        let connection = Connection::new(servers, self.timeout, &bearer);
        Ok(Client { connection: Arc::new(connection) })
    }

    fn tls(&self) -> Result<Option<Connector>> {
        if let Some(certificate) = &self.pinned {
            return Connector::pinned(certificate).map(Some);
        }
        let (cert, key) = (self.client_cert.as_deref(), self.client_key.as_deref());
        let identity = Identity::new(cert, key, "a client certificate and its key")?;
        let is_asked_for = identity.is_some() || self.ca_cert.is_some();
        is_asked_for.then(|| Connector::from_files(self.ca_cert.as_deref(), identity)).transpose()
    }

    fn bearer(&self) -> Result<Bearer> {
        match &self.token {
            None => Ok(Bearer::default()),
            Some(Token::Given(token)) => Bearer::given(token),
            Some(Token::InFile(path)) => Bearer::in_file(path),
        }
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Given(_) => f.write_str("<secret>"),
            Self::InFile(path) => path.fmt(f),
        }
    }
}
