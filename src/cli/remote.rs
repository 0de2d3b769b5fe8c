//! The options that pick a server and a run. Nothing connects until a command asks.

use std::time::Duration;

use super::number;
use crate::client::{Client, Run};
use crate::error::Result;
use crate::model::names::check_name;

pub const HEADING: &str = "Client options";
pub const DEFAULT_ADDRESS: &str = "127.0.0.1:50051";

#[derive(clap::Args)]
#[command(next_help_heading = HEADING)]
pub struct Options {
    /// The server, as host:port or a URL, or several with commas
    #[arg(long, global = true, env = "SEEDBANK_ENDPOINT", default_value = DEFAULT_ADDRESS)]
    endpoint: String,
    /// The run to act on [default: default]
    #[arg(long, global = true, env = "SEEDBANK_RUN")]
    run: Option<String>,
    /// Fail unless the run is still at this incarnation
    #[arg(long, global = true, value_name = "N", value_parser = number::unsigned)]
    incarnation: Option<u64>,
    /// How long to keep retrying once connected
    #[arg(long, global = true, value_name = "SECONDS", default_value = "60", value_parser = number::seconds)]
    timeout: Duration,
}

pub struct Remote {
    options: Options,
    joined: Option<Run>,
}

impl Remote {
    pub fn new(options: Options) -> Self {
        Self { options, joined: None }
    }

    pub async fn client(&self) -> Result<Client> {
        Client::builder().timeout(self.options.timeout).connect(&self.options.endpoint).await
    }

    pub async fn run(&mut self) -> Result<Run> {
        self.run_or("").await
    }

    /// The run that `--run` names, or else `fallback`.
    pub async fn run_or(&mut self, fallback: &str) -> Result<Run> {
        match self.options.run.clone() {
            Some(name) => self.named_run(&name).await,
            None => self.join(fallback).await,
        }
    }

    /// Refuses an empty name, so that an unset shell variable cannot select the default run.
    pub async fn named_run(&mut self, name: &str) -> Result<Run> {
        check_name("run name", name)?;
        self.join(name).await
    }

    pub async fn close(self) {
        if let Some(run) = self.joined {
            run.close().await;
        }
    }

    async fn join(&mut self, name: &str) -> Result<Run> {
        let incarnation = self.options.incarnation.unwrap_or_default();
        let run = self.client().await?.run_at_incarnation(name, incarnation)?;
        Ok(self.joined.insert(run).clone())
    }
}
