//! Who is calling, and what they may do.

mod local_user;
mod tokens;

pub use local_user::user_behind;
pub use tokens::Tokens;

use crate::base::error::{Result, ensure};
use crate::model::names::run_name;

/// Each may do all that those before it may.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display, strum::EnumString)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum Role {
    Reader,
    Worker,
    Operator,
}

#[derive(Debug)]
pub struct Principal {
    /// For the log. Never a secret.
    pub name: String,
    pub role: Role,
    /// Names, or prefixes followed by `*`.
    runs: Vec<String>,
}

impl Principal {
    /// A caller of a server that has no tokens.
    pub fn unrestricted(name: String) -> Self {
        Self { name, role: Role::Operator, runs: vec!["*".to_owned()] }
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
