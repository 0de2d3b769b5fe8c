//! `serve --config`: a TOML file whose keys are the flags.
//!
//! Each key that no flag or variable has set is turned into its flag, so that all three sources are
//! checked by the same code and none can fall behind.

use std::any::TypeId;
use std::collections::HashSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Command};
use itertools::Itertools;
use toml::{Table, Value};

use crate::base::error::{Result, bail, ensure, error};
use crate::base::text;
use crate::files;

/// The flags that `file` adds to those of `command` that were `given`.
pub fn flags(file: &Path, command: &Command, given: &ArgMatches) -> Result<Vec<OsString>> {
    let contents = files::read_text(file, file.display())?;
    let folder = file.parent().unwrap_or(Path::new(""));
    parse(&contents, folder, command, given).map_err(|cause| cause.within(file.display()))
}

/// An empty one is likelier a mistake in a template than a wish for the default.
pub fn refuse_empty_variables(command: &Command, given: &ArgMatches) -> Result<()> {
    let is_used =
        |it: &&Arg| given.value_source(it.get_id().as_str()) == Some(ValueSource::EnvVariable);
    for name in command.get_arguments().filter(is_used).filter_map(Arg::get_env) {
        let is_empty = std::env::var_os(name).is_some_and(|value| value.is_empty());
        let name = name.display();
        ensure!(!is_empty, InvalidArgument, "{name} is empty; unset it or give it a value");
    }
    Ok(())
}

fn parse(
    contents: &str,
    folder: &Path,
    command: &Command,
    given: &ArgMatches,
) -> Result<Vec<OsString>> {
    // toml's own message quotes the line, and this may be the file of tokens by mistake.
    let table: Table = toml::from_str(contents).map_err(|cause: toml::de::Error| {
        let line = text::line_at(contents, cause.span().unwrap_or_default().start);
        error!(InvalidArgument, "line {line}: {}", cause.message())
    })?;
    let settings = || command.get_arguments().filter(|it| it.get_id() != "config");
    let (mut flags, mut seen) = (Vec::new(), HashSet::new());
    for (key, value) in table {
        let name = key.replace('_', "-");
        let Some(setting) = settings().find(|it| it.get_long() == Some(&name)) else {
            let known = settings().filter_map(Arg::get_long).join(", ");
            bail!(InvalidArgument, "unknown key {key:?}; the keys are {known}");
        };
        ensure!(seen.insert(name.clone()), InvalidArgument, "{key:?} is given twice");
        let flag = flag(setting, value, folder).map_err(|cause| cause.within(&key))?;
        check(setting, flag.as_ref()).map_err(|cause| cause.within(&key))?;
        let source = given.value_source(setting.get_id().as_str());
        if source.is_none_or(|source| source == ValueSource::DefaultValue) {
            flags.extend(flag);
        }
    }
    Ok(flags)
}

fn flag(setting: &Arg, value: Value, folder: &Path) -> Result<Option<OsString>> {
    let name = setting.get_long().unwrap_or_default();
    if !setting.get_action().takes_values() {
        let is_on =
            value.as_bool().ok_or_else(|| error!(InvalidArgument, "expected true or false"))?;
        return Ok(is_on.then(|| format!("--{name}").into()));
    }
    let text = match value {
        Value::String(text) => text,
        Value::Integer(number) => number.to_string(),
        Value::Array(items)
            if setting.get_value_delimiter().is_some() && items.iter().all(Value::is_str) =>
        {
            items.iter().filter_map(Value::as_str).join(",")
        }
        other => {
            let kind = other.type_str();
            bail!(InvalidArgument, "expected text in quotes, not a value of type {kind}");
        }
    };
    ensure!(!text.is_empty(), InvalidArgument, "the value is empty");
    let is_path = setting.get_value_parser().type_id() == TypeId::of::<PathBuf>();
    let mut flag = OsString::from(format!("--{name}="));
    flag.push(if is_path { folder.join(text) } else { text.into() });
    Ok(Some(flag))
}

/// Tries the value by itself, so that a bad one is blamed on the file even if it is overridden.
fn check(setting: &Arg, flag: Option<&OsString>) -> Result<()> {
    let alone = Command::new("").no_binary_name(true).arg(setting.clone().env(None));
    alone.try_get_matches_from(flag).map(drop).map_err(|cause| {
        let explained = cause.to_string();
        let lines = explained.trim_start_matches("error: ").lines().take_while(|it| !it.is_empty());
        error!(InvalidArgument, "{}", lines.map(str::trim).join(" "))
    })
}
