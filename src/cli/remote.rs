//! The options that pick a server and a run. Nothing connects until a command asks.

use std::ffi::OsStr;
use std::path::PathBuf;
use std::time::Duration;

use super::number;
use crate::base::error::{Result, ensure};
use crate::client::{Client, ClientBuilder, Run};
use crate::evidence::Side;
use crate::model::names::check_name;
use crate::wire::DEFAULT_ADDRESS;

pub const HEADING: &str = "Client options";

#[derive(clap::Args)]
#[command(next_help_heading = HEADING)]
pub struct Options {
    /// The server, as host:port or a URL, or several with commas
    #[arg(long, global = true, env = "SEEDBANK_ENDPOINT", default_value = DEFAULT_ADDRESS)]
    endpoint: String,
    #[arg(skip)]
    pub is_endpoint_named: bool,
    /// The run to act on [default: default]
    #[arg(long, global = true, env = "SEEDBANK_RUN")]
    run: Option<String>,
    /// Whether the variable has named the run, and no flag.
    #[arg(skip)]
    pub is_run_inherited: bool,
    /// Fail unless the run is still at this incarnation
    #[arg(long, global = true, value_name = "N", value_parser = number::unsigned)]
    incarnation: Option<u64>,
    /// How long to keep retrying once connected
    #[arg(long, global = true, value_name = "SECONDS", default_value = "60", value_parser = number::seconds)]
    timeout: Duration,
    /// The bearer token. Other users can see a flag, so prefer SEEDBANK_TOKEN
    #[arg(long, global = true, conflicts_with = "token_file")]
    token: Option<String>,
    /// A file that holds the token [env: SEEDBANK_TOKEN_FILE]
    #[arg(long, global = true, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// Use TLS, and trust these authorities [env: SEEDBANK_CA_CERT]
    #[arg(long, global = true, value_name = "FILE")]
    ca_cert: Option<PathBuf>,
    /// Use TLS, and show this certificate [env: SEEDBANK_CLIENT_CERT]
    #[arg(long, global = true, value_name = "FILE")]
    client_cert: Option<PathBuf>,
    /// That certificate's private key [env: SEEDBANK_CLIENT_KEY]
    #[arg(long, global = true, value_name = "FILE")]
    client_key: Option<PathBuf>,
    /// Send the token to another host without TLS [env: SEEDBANK_ALLOW_PLAINTEXT]
    #[arg(long, global = true)]
    allow_plaintext: bool,
}

impl Options {
    /// `serve` would otherwise take these flags, ignore them, and seem to be guarded by them.
    pub fn refuse_credentials(&self) -> Result<()> {
        let Self { token, token_file, ca_cert, client_cert, client_key, .. } = self;
        ensure!(
            token.is_none()
                && [token_file, ca_cert, client_cert, client_key].iter().all(|it| it.is_none()),
            InvalidArgument,
            "--token, --token-file, --ca-cert, --client-cert and --client-key are for clients; a \
             server takes --tokens, --tls-cert, --tls-key and --tls-client-ca"
        );
        Ok(())
    }

    /// The variables that give a worker the same server, run and credentials.
    pub fn as_variables(&self) -> impl Iterator<Item = (&str, &OsStr)> {
        [
            ("SEEDBANK_ENDPOINT", self.is_endpoint_named.then(|| self.endpoint.as_ref())),
            ("SEEDBANK_RUN", self.run.as_ref().map(OsStr::new)),
            ("SEEDBANK_TOKEN", self.token.as_ref().map(OsStr::new)),
            ("SEEDBANK_TOKEN_FILE", self.token_file.as_ref().map(OsStr::new)),
            ("SEEDBANK_CA_CERT", self.ca_cert.as_ref().map(OsStr::new)),
            ("SEEDBANK_CLIENT_CERT", self.client_cert.as_ref().map(OsStr::new)),
            ("SEEDBANK_CLIENT_KEY", self.client_key.as_ref().map(OsStr::new)),
            ("SEEDBANK_ALLOW_PLAINTEXT", self.allow_plaintext.then_some("1".as_ref())),
        ]
        .into_iter()
        .filter_map(|(name, value)| Some((name, value?)))
    }
}

pub struct Remote {
    options: Options,
    joined: Option<Run>,
}

impl Remote {
    pub fn new(options: Options) -> Self {
        Self { options, joined: None }
    }

    pub fn options(&self) -> &Options {
        &self.options
    }

    pub async fn client(&self) -> Result<Client> {
        self.builder().connect(&self.options.endpoint).await
    }

    /// The address of a server that is serving. No token is sent, so none can be exposed.
    pub async fn check_health(&self, endpoint: &str) -> Result<String> {
        self.builder().allow_plaintext().connect(endpoint).await?.check_health().await
    }

    /// For a program that outlasts its server's absence, and soon says that it is away.
    pub fn lazy_client(&self, patience: Duration) -> Result<Client> {
        self.builder().timeout(patience.min(self.options.timeout)).connect_lazily(self.endpoint())
    }

    pub fn endpoint(&self) -> &str {
        &self.options.endpoint
    }

    /// For a command on all runs, which would seem to be narrowed by the flag.
    pub fn refuse_run_flag(&self, remedy: &str) -> Result<()> {
        ensure!(
            self.options.run.is_none() || self.options.is_run_inherited,
            InvalidArgument,
            "this command acts on all runs, and takes no --run; {remedy}"
        );
        Ok(())
    }

    pub fn is_run_inherited(&self) -> bool {
        self.options.is_run_inherited
    }

    fn builder(&self) -> ClientBuilder {
        let Options {
            timeout,
            allow_plaintext,
            token,
            token_file,
            ca_cert,
            client_cert,
            client_key,
            ..
        } = &self.options;
        let builder = Client::builder().timeout(*timeout).credentials_from_env();
        let builder = if *allow_plaintext { builder.allow_plaintext() } else { builder };
        let builder = token.iter().fold(builder, ClientBuilder::token);
        let builder = token_file.iter().fold(builder, ClientBuilder::token_file);
        let builder = ca_cert.iter().fold(builder, ClientBuilder::ca_cert);
        let builder = client_cert.iter().fold(builder, ClientBuilder::client_cert);
        client_key.iter().fold(builder, ClientBuilder::client_key)
    }

    /// `found` is what [`Side::in_folder`] has made of the name.
    pub async fn side(&self, name: &str, found: Option<Side>) -> Result<Side> {
        match found {
            Some(side) => Ok(side),
            None => Side::on_server(name, self.client()).await,
        }
    }

    /// Refuses an empty name, so that an unset shell variable cannot select the default run.
    pub fn chosen_run(&self) -> Result<Option<&str>> {
        let name = self.options.run.as_deref();
        name.map(|name| check_name("run name", name).map(|()| name)).transpose()
    }

    /// The run that has been joined, on a connection of its own. The caller closes it.
    pub async fn separate_run(&self) -> Result<Run> {
        let joined = self.joined.as_ref().expect("a run has been joined");
        let incarnation = joined.incarnation().unwrap_or_default();
        self.client().await?.run_at_incarnation(joined.name(), incarnation)
    }

    pub async fn run(&mut self) -> Result<Run> {
        self.run_or("").await
    }

    /// The run that `--run` names, or else `fallback`.
    pub async fn run_or(&mut self, fallback: &str) -> Result<Run> {
        let name = self.chosen_run()?.unwrap_or(fallback);
        let incarnation = self.options.incarnation.unwrap_or_default();
        let run = self.client().await?.run_at_incarnation(name, incarnation)?;
        Ok(self.joined.insert(run).clone())
    }

    /// A `name` takes the place of `--run`.
    pub async fn named_run(&mut self, name: Option<String>) -> Result<Run> {
        self.options.run = name.or(self.options.run.take());
        self.run().await
    }

    pub async fn close(self) {
        if let Some(run) = self.joined {
            run.close().await;
        }
    }
}
