//! Who is calling, and what they may do.

mod local_user;
mod overflow;
mod tokens;

use std::sync::{Arc, OnceLock};

pub use local_user::user_behind;
pub use tokens::Tokens;

use super::methods::Method;
use crate::base::error::{Error, Result, ensure, error};
use crate::model::names::run_name;

/// Each may do all that those before it may.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display, strum::EnumString)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum Role {
    Reader,
    Worker,
    Operator,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Principal {
    /// For the log. Never a secret.
    pub name: String,
    pub role: Role,
    /// Names, or prefixes followed by `*`.
    runs: Vec<String>,
    /// What a reload has made of the token, if it has changed or removed it. A call in progress can
    /// follow this without a lock.
    successor: OnceLock<Option<Arc<Self>>>,
}

impl Principal {
    fn new(name: String, role: Role, runs: Vec<String>) -> Self {
        Self { name, role, runs, successor: OnceLock::new() }
    }

    /// A caller of a server that has no tokens.
    pub fn unrestricted(name: String) -> Self {
        Self::new(name, Role::Operator, vec!["*".to_owned()])
    }

    /// What the same token stands for now.
    pub fn current(&self) -> Result<&Self> {
        let mut current = self;
        while let Some(successor) = current.successor.get() {
            current = successor.as_deref().ok_or_else(unknown_token)?;
        }
        Ok(current)
    }

    pub fn check_method(&self, method: &Method) -> Result<()> {
        let (Self { name, role, .. }, least) = (self, method.role.unwrap_or(Role::Reader));
        ensure!(
            *role >= least,
            PermissionDenied,
            "{} needs the role {least}, and the token {name:?} has the role {role}",
            method.name
        );
        Ok(())
    }

    pub fn may_reach(&self, run: &str) -> bool {
        self.runs.iter().any(|pattern| match pattern.strip_suffix('*') {
            Some(prefix) => run.starts_with(prefix),
            None => run == pattern,
        })
    }

    /// Returns the run's name, where the empty one means the default run.
    pub fn check_run<'a>(&self, run: &'a str) -> Result<&'a str> {
        let (name, run) = (&self.name, run_name(run)?);
        ensure!(self.may_reach(run), PermissionDenied, "the token {name:?} is not for run {run:?}");
        Ok(run)
    }
}

fn unknown_token() -> Error {
    error!(Unauthenticated, "this server knows no such token")
}
