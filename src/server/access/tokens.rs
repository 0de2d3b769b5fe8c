//! The file of bearer tokens. No message here repeats a value from it that could be a secret.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use serde::Deserialize;
use sha2::{Digest, Sha256};
use toml::Spanned;

use super::{Principal, Role, unknown_token};
use crate::base::error::{Result, ensure, error};
use crate::base::text;
use crate::files;
use crate::model::names::check_name;

const LEAST_SECRET_BYTES: usize = 16;
const SHAPE: &str = "each [[token]] has a name, a secret, a role (\"reader\", \"worker\" or \
                     \"operator\") and a list of runs, and nothing else";

/// By the SHA-256 of the secret, so that the time of a lookup says nothing of it.
pub struct Tokens(HashMap<[u8; 32], Arc<Principal>>);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(default)]
    token: Vec<Spanned<Entry>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    name: String,
    secret: String,
    #[serde(with = "serde_with::As::<serde_with::DisplayFromStr>")]
    role: Role,
    runs: Vec<String>,
}

impl Tokens {
    pub fn load(path: &Path) -> Result<Self> {
        Self::parse(&files::read_text(path, "the file of tokens")?)
            .map_err(|cause| cause.within(path.display()))
    }

    pub fn find(&self, secret: &str) -> Result<Arc<Principal>> {
        self.0.get(&digest(secret)).cloned().ok_or_else(unknown_token)
    }

    /// Takes the place of `old`, also for the calls that it has let in.
    pub fn succeed(&mut self, old: &Self) {
        for (digest, before) in &old.0 {
            match self.0.get_mut(digest) {
                // Or each reload would lengthen the way from an open stream to its token.
                Some(now) if now == before => *now = before.clone(),
                now => _ = before.successor.set(now.cloned()),
            }
        }
    }

    fn parse(contents: &str) -> Result<Self> {
        let line = |offset| format!("line {}", text::line_at(contents, offset));
        let file: File = toml::from_str(contents).map_err(|cause| {
            let is_missing = cause.message().starts_with("missing field");
            let problem = if is_missing { cause.message() } else { "unexpected text" };
            error!(InvalidArgument, "{problem}; {SHAPE}")
                .within(line(cause.span().unwrap_or_default().start))
        })?;
        ensure!(!file.token.is_empty(), InvalidArgument, "there are no tokens; {SHAPE}");
        let (mut tokens, mut names) = (Self(HashMap::new()), HashSet::new());
        for entry in file.token {
            let start = entry.span().start;
            tokens
                .add(entry.into_inner(), &mut names)
                .map_err(|cause| cause.within(line(start)))?;
        }
        Ok(tokens)
    }

    fn add(&mut self, entry: Entry, names: &mut HashSet<String>) -> Result<()> {
        let Entry { name, secret, role, runs } = entry;
        ensure!(
            !name.contains(&secret) || secret.len() < LEAST_SECRET_BYTES,
            InvalidArgument,
            "the name holds the secret, and names are logged"
        );
        check_name("token's name", &name)?;
        ensure!(
            secret.len() >= LEAST_SECRET_BYTES && secret.bytes().all(|it| it.is_ascii_graphic()),
            InvalidArgument,
            "a secret is {LEAST_SECRET_BYTES} or more ASCII characters without spaces; make one \
             with `openssl rand -hex 32`"
        );
        ensure!(!runs.is_empty(), InvalidArgument, "the list of runs is empty; [\"*\"] means all");
        for pattern in &runs {
            check_name("run name", pattern)?;
            let stem = pattern.strip_suffix('*').unwrap_or(pattern);
            ensure!(!stem.contains('*'), InvalidArgument, "a * may only end a run's name");
        }
        ensure!(names.insert(name.clone()), InvalidArgument, "an earlier token has the same name");
        let earlier = self.0.insert(digest(&secret), Arc::new(Principal::new(name, role, runs)));
        ensure!(earlier.is_none(), InvalidArgument, "an earlier token has the same secret");
        Ok(())
    }
}

fn digest(secret: &str) -> [u8; 32] {
    Sha256::digest(secret).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    const GOOD: &str = "[[token]]\nname = \"a\"\nsecret = \"hunter2-hunter2-hunter2\"\n\
                        role = \"Worker\"\nruns = [\"exp\", \"sweep-*\"]\n";

    #[test]
    fn a_token_reaches_its_names_and_prefixes_alone() {
        let tokens = Tokens::parse(GOOD).unwrap();
        assert!(tokens.find("hunter2-hunter2-hunter").is_err());
        let principal = tokens.find("hunter2-hunter2-hunter2").unwrap();
        let reached = ["exp", "exp2", "sweep-", "sweep-7", "sweep", ""]
            .map(|run| principal.check_run(run).is_ok());
        assert_eq!(reached, [true, false, true, true, false, false]);
    }

    #[test]
    fn a_mistake_is_placed_without_repeating_the_secret() {
        let secret = "\"hunter2-hunter2-hunter2\"";
        for (contents, expected) in [
            (String::new(), "there are no tokens"),
            (GOOD.replace(secret, "hunter2-hunter2-hunter2"), "line 3: unexpected text"),
            (GOOD.replace(secret, "\"hunter2\""), "line 1: a secret is 16 or more"),
            (GOOD.replace("\"Worker\"", secret), "line 4: unexpected text"),
            (GOOD.replace("\"a\"", secret), "the name holds the secret"),
            (GOOD.replace("role", secret), "line 4: unexpected text"),
            (GOOD.replace("role = \"Worker\"\n", ""), "missing field `role`"),
            (GOOD.replace("sweep-*", "*-sweep"), "a * may only end"),
            (GOOD.repeat(2), "line 6: an earlier token has the same name"),
            (GOOD.to_owned() + &GOOD.replace("\"a\"", "\"b\""), "the same secret"),
        ] {
            let message = Tokens::parse(&contents).err().unwrap().to_string();
            assert!(message.contains(expected) && !message.contains("hunter2"), "{message}");
        }
    }
}
