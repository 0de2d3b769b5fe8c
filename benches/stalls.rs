//! How long one run waits for a reservation while another checkpoints, restores or is deleted.
//!
//! `cargo bench --bench stalls` measures the usual sizes. Others are given as in `-- members=39000`.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use itertools::Itertools;
use seedbank::internal::{AuditRecord, Auditor, ScopePath};
use seedbank::rng::PathElement;
use seedbank::{
    Attachment, Checkpoint, Client, Device, GeneratorId, LocalState, Member, Reserve, Result,
    Resume, Run,
};
use tempfile::TempDir;
use tokio::sync::oneshot;

const USUAL: &str = "members=200 members=2000 keys=100000 keys=1000000 generators=100000 \
                     generators=1000000 records=100000 records=1000000";
/// In base64, the 27 KB that a member with torch, NumPy and `random` takes.
const STATE_BYTES: usize = 20_250;
const MEMBERS_PER_CONNECTION: usize = 1000;
const BATCH: usize = 20_000;
/// Long enough to take in the shrinking of the file that may follow.
const AFTERMATH: Duration = Duration::from_secs(2);

struct Server {
    address: String,
    process: Child,
    _folder: TempDir,
}

impl Server {
    fn start() -> Self {
        // Not in /tmp, which is often in memory.
        let folder = TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let mut serve = Command::new(env!("CARGO_BIN_EXE_seedbank"));
        serve.args(["serve", "--listen=127.0.0.1:0", "--log-format=json"]).current_dir(&folder);
        let mut process = serve.stderr(Stdio::piped()).spawn().unwrap();
        let line = BufReader::new(process.stderr.take().unwrap()).lines().next().unwrap().unwrap();
        let event: serde_json::Value = serde_json::from_str(&line).unwrap();
        Self { address: event["address"].as_str().expect(&line).into(), process, _folder: folder }
    }

    fn run(&self, name: &str) -> Result<Run> {
        Client::builder().timeout(Duration::from_secs(600)).connect_lazily(&self.address)?.run(name)
    }

    fn peak_megabytes(&self) -> u64 {
        let status =
            std::fs::read_to_string(format!("/proc/{}/status", self.process.id())).unwrap();
        let line = status.lines().find(|it| it.starts_with("VmHWM")).unwrap();
        line.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap() * 1024 / 1_000_000
    }

    /// A cell with the other run's longest wait during `work`, and how long that took.
    async fn beside<T>(&self, work: impl Future<Output = Result<T>>) -> Result<String> {
        let (address, (stop, mut stopped)) = (self.address.clone(), oneshot::channel::<()>());
        // With a runtime of its own, so that it does not wait for the busy run's clients.
        let probe = std::thread::spawn(move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            runtime.unwrap().block_on(async {
                let run = Client::builder().connect(&address).await?.run("other")?;
                let generator = run.ensure_random_seed_generator("g", 1).await?;
                let mut longest = Duration::ZERO;
                while stopped.try_recv().is_err() {
                    let started = Instant::now();
                    generator.reserve(1).await?;
                    longest = longest.max(started.elapsed());
                    tokio::time::sleep(Duration::from_millis(1)).await;
                }
                Ok::<_, seedbank::Error>(longest)
            })
        });
        tokio::time::sleep(Duration::from_millis(100)).await;
        let started = Instant::now();
        let (outcome, took) = (work.await, started.elapsed());
        tokio::time::sleep(AFTERMATH).await;
        _ = stop.send(());
        let longest = probe.join().unwrap()?;
        outcome.map(|_| format!("{} ms in {:.1} s", longest.as_millis(), took.as_secs_f64()))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}

/// Each round moves every generator on or adds as many keys again, and takes the last round's away.
async fn fill(run: &Run, kind: &str, count: usize, round: usize) -> Result<()> {
    let named = GeneratorId::named("g")?;
    for numbers in &(0..count).chunks(BATCH) {
        match kind {
            "members" => {}
            "keys" => {
                let key = |it| (named.clone(), Reserve::new(1).key(format!("{round}/{it:07}")));
                run.ensure_random_seed_generator("g", 1).await?;
                run.reserve_batch(numbers.map(key)).await?;
            }
            "generators" => {
                let device = |it| (Device::new("cuda", it as i64).unwrap().into(), Reserve::new(1));
                run.reserve_batch(numbers.map(device)).await?;
            }
            "records" if round > 0 => {}
            "records" => {
                let auditor = Auditor::start(run);
                for number in numbers {
                    let path = [number / 100, number % 100].map(|it| PathElement::Integer(it as _));
                    auditor.record(AuditRecord::new(ScopePath::new(&path)?, "torch", "0123abcd")?);
                }
                auditor.flush().await?;
            }
            _ => panic!("{kind} is none of members, keys, generators and records"),
        }
    }
    if kind == "keys" && round > 0 {
        run.generator(named).retire_keys(&format!("{}/", round - 1)).await?;
    }
    Ok(())
}

fn attachment(member: Member) -> Attachment {
    let (mut attachment, mut state) = (Attachment::default(), vec![7; STATE_BYTES]);
    state[..4].copy_from_slice(&member.index().to_le_bytes());
    attachment.states.insert("state".into(), LocalState::new(state));
    attachment
}

async fn measure(kind: &str, count: usize) -> Result<()> {
    let (server, members) = (Server::start(), if kind == "members" { count } else { 1 });
    let connections = (0..members.div_ceil(MEMBERS_PER_CONNECTION)).map(|_| server.run("busy"));
    let runs: Vec<_> = connections.try_collect()?;
    let everyone = || {
        let member = |index| Member::new(index as u32, members as u32).unwrap();
        (0..members).map(member).map(|it| (&runs[it.index() as usize / MEMBERS_PER_CONNECTION], it))
    };
    // A handle that has not joined makes one call at a time.
    for run in &runs {
        run.join(Some(1)).await?;
    }
    fill(&runs[0], kind, count, 0).await?;
    let checkpoint =
        |(run, it): (_, _)| Run::checkpoint(run, it, Checkpoint::new("c", attachment(it)));
    let checkpoint = server.beside(try_join_all(everyone().map(checkpoint))).await?;

    // A job restores from the file that it saved, and by then the run has moved on.
    let mut file = Some(runs[0].export_snapshot("c").await?);
    fill(&runs[0], kind, count, 1).await?;
    let resumes = everyone().map(|(run, member)| {
        let resume = file.take().map_or(Resume::from_label("c"), Resume::from_snapshot);
        async move {
            assert!(run.resume(member, resume).await?.attachment == attachment(member));
            Ok(())
        }
    });
    let restore = server.beside(try_join_all(resumes)).await?;
    let delete = server.beside(server.run("busy")?.delete()).await?;
    println!(
        "| {count} {kind} | {checkpoint} | {restore} | {delete} | {} |",
        server.peak_megabytes()
    );
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let given = std::env::args().skip(1).filter(|it| it != "--bench").join(" ");
    println!(
        "| The busy run has | Checkpoint | Restore | Delete | Peak MB |\n|---|---|---|---|---|"
    );
    for case in if given.is_empty() { USUAL } else { &given }.split_whitespace() {
        let (kind, count) = case.split_once('=').expect("a case is given as KIND=COUNT");
        measure(kind, count.parse().expect("a count is a number")).await?;
    }
    Ok(())
}
