//! Connecting, and finding generators.

use std::env;
use std::mem::MaybeUninit;
use std::time::Duration;

use seedbank::internal::DEFAULT_ADDRESS;
use seedbank::{Client, Device};

use crate::arguments::{Text, required};
use crate::generator::Generator;
use crate::status::{Failure, Result, Status, guarded};
use crate::threads::Threads;

/// A connection to one run, in the first incarnation that it sees.
pub struct Run {
    run: seedbank::Run,
    threads: Threads,
}

/// Connects to a run, which need not exist yet.
///
/// `endpoints` is "host:port", a URL, or several with commas. NULL stands for SEEDBANK_ENDPOINT, or
/// else 127.0.0.1:50051. A `name` of NULL stands for SEEDBANK_RUN, or else "default". Later calls
/// are retried for `timeout_seconds`, or for 60 if that is 0. Credentials come from the environment.
#[unsafe(no_mangle)]
pub extern "C" fn seedbank_connect(
    endpoints: Text,
    name: Text,
    timeout_seconds: f64,
    run: Option<&mut MaybeUninit<Box<Run>>>,
) -> Status {
    guarded(|| {
        let result = required(run, "place for the run")?;
        let endpoints = setting(endpoints, "endpoint", "SEEDBANK_ENDPOINT", DEFAULT_ADDRESS)?;
        let name = setting(name, "run's name", "SEEDBANK_RUN", "")?;
        let timeout = Duration::try_from_secs_f64(timeout_seconds).map_err(|_| {
            Failure::invalid(format!(
                "the timeout must be a number of seconds, not {timeout_seconds}"
            ))
        })?;
        let builder = Client::builder().credentials_from_env();
        let builder = if timeout.is_zero() { builder } else { builder.timeout(timeout) };
        let threads = Threads::start()?;
        let run = threads.wait(async { builder.connect(&endpoints).await?.run(&name) })?;
        result.write(Box::new(Run { run, threads }));
        Ok(())
    })
}

/// Makes sure that the run exists with this root seed, from which the devices' seeds are derived.
/// Every worker of a job can call this.
#[unsafe(no_mangle)]
pub extern "C" fn seedbank_join(run: Option<&Run>, root_seed: u64) -> Status {
    guarded(|| {
        let Run { run, threads } = required(run, "run")?;
        threads.wait(run.join(Some(root_seed))).map(drop)
    })
}

/// Frees a run, or does nothing for NULL. Its generators and leases go on working.
#[unsafe(no_mangle)]
pub extern "C" fn seedbank_run_free(run: Option<Box<Run>>) {
    if let Some(Run { run, threads }) = run.map(|it| *it) {
        guarded(|| {
            _ = threads.wait(async {
                run.clone().close().await;
                Ok(())
            });
            Ok(())
        });
        threads.free(run);
    }
}

/// Creates a named generator. With `exist_ok`, it accepts one that was created with this same seed,
/// and leaves that where it is.
#[unsafe(no_mangle)]
pub extern "C" fn seedbank_set_random_seed_generator(
    run: Option<&Run>,
    name: Text,
    seed: u64,
    exist_ok: bool,
    generator: Option<&mut MaybeUninit<Box<Generator>>>,
) -> Status {
    find(run, generator, |Run { run, threads }| {
        let name = name.required("generator's name")?;
        match exist_ok {
            true => threads.wait(run.ensure_random_seed_generator(name, seed)),
            false => threads.wait(run.set_random_seed_generator(name, seed)),
        }
    })
}

/// Looks up a named generator.
#[unsafe(no_mangle)]
pub extern "C" fn seedbank_get_random_seed_generator(
    run: Option<&Run>,
    name: Text,
    generator: Option<&mut MaybeUninit<Box<Generator>>>,
) -> Status {
    find(run, generator, |Run { run, threads }| {
        threads.wait(run.get_random_seed_generator(name.required("generator's name")?))
    })
}

/// Gives the generator of a device such as "cpu" or "cuda:1", which the server makes on first use.
/// `node` is the label of the device's node. NULL stands for SEEDBANK_NODE, or else for no label.
#[unsafe(no_mangle)]
pub extern "C" fn seedbank_default_generator(
    run: Option<&Run>,
    device: Text,
    node: Text,
    generator: Option<&mut MaybeUninit<Box<Generator>>>,
) -> Status {
    find(run, generator, |Run { run, .. }| {
        let device: Device = device.required("device")?.parse()?;
        Ok(run.default_generator(device.on_node(setting(node, "node", "SEEDBANK_NODE", "")?)?))
    })
}

fn find(
    run: Option<&Run>,
    result: Option<&mut MaybeUninit<Box<Generator>>>,
    how: impl FnOnce(&Run) -> Result<seedbank::Generator>,
) -> Status {
    guarded(|| {
        let (run, result) = (required(run, "run")?, required(result, "place for the generator")?);
        result.write(Box::new(Generator { generator: how(run)?, threads: run.threads.clone() }));
        Ok(())
    })
}

fn setting(given: Text, what: &str, variable: &str, default: &str) -> Result<String> {
    match (given.optional(what)?, env::var(variable)) {
        (Some(given), _) => Ok(given.to_owned()),
        (None, Ok(value)) => Ok(value),
        (None, Err(env::VarError::NotPresent)) => Ok(default.to_owned()),
        (None, Err(_)) => Err(Failure::invalid(format!("{variable} is not UTF-8"))),
    }
}
