//! The Rust side of `benches/leases.py`, which starts the server and gives its address.
//!
//! It prints three numbers: the nanoseconds of a mutex and an addition, those of a leased
//! reservation, and the longest wait in milliseconds of 64 holders that are snapshotted every second.

use std::hint::black_box;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use seedbank::{Client, Device, Reserve, Result, Run};
use tokio::time::{sleep, sleep_until};

const TURNS: u32 = 30_000_000;
const HOLDERS: i64 = 64;
const SNAPSHOTS: u32 = 5;
/// Each holder launches this many kernels in a row, and then waits for its device.
const LAUNCHES: usize = 20;
const PAUSE: Duration = Duration::from_millis(1);

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let endpoint = std::env::args().nth(1).expect("the server's address is the argument");
    let connect = async |name: &str| Client::connect(&endpoint).await?.run(name);

    let (count, state) = (black_box(4), black_box(Mutex::new(0_u64)));
    let started = Instant::now();
    for _ in 0..TURNS {
        let mut offset = state.lock().expect("no holder panics");
        black_box(*offset);
        *offset += count;
    }
    let mutex = started.elapsed();

    let lease = connect("rust").await?.ensure_random_seed_generator("g", 7).await?.lease().await?;
    let started = Instant::now();
    for _ in 0..TURNS {
        black_box(lease.reserve(Reserve::new(count).alignment(4)).await?.offset);
    }
    let leased = started.elapsed();
    lease.release().await?;

    let runs = try_join_all((0..HOLDERS).map(|_| connect("holders"))).await?;
    let start = Instant::now() + Duration::from_secs(1);
    let end = start + Duration::from_secs(SNAPSHOTS.into());
    let coordinator = connect("holders").await?;
    let snapshots = async {
        for second in 0..SNAPSHOTS {
            sleep_until((start + Duration::from_secs(second.into())).into()).await;
            coordinator
                .create_snapshot(&format!("{:x}", getrandom::u64().unwrap_or_default()))
                .await?;
        }
        Ok(())
    };
    let holders =
        try_join_all(runs.iter().zip(0..).map(|(run, index)| hold(run, index, start, end)));
    let (waits, ()) = tokio::try_join!(holders, snapshots)?;

    let each = |all: Duration| all.as_nanos() as f64 / f64::from(TURNS);
    let longest = waits.into_iter().max().unwrap_or_default();
    println!("{} {} {}", each(mutex), each(leased), longest.as_secs_f64() * 1000.0);
    Ok(())
}

/// Returns the longest that one reservation took between `start` and `end`.
async fn hold(run: &Run, index: i64, start: Instant, end: Instant) -> Result<Duration> {
    let generator = run.default_generator(Device::new("cuda", index)?);
    let mut next = generator.info().await?.offset;
    let (lease, mut longest) = (generator.lease().await?, Duration::ZERO);
    while Instant::now() < end {
        for _ in 0..LAUNCHES {
            let asked = Instant::now();
            assert_eq!(lease.reserve(4).await?.offset, next, "an offset was skipped");
            next += 4;
            if asked >= start {
                longest = longest.max(asked.elapsed());
            }
        }
        sleep(PAUSE).await;
    }
    lease.release().await.map(|()| longest)
}
