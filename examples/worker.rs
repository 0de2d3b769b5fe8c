//! One rank of a training job. Start a server, then `cargo run --example worker -- RANK`.

use std::env;
use std::error::Error;

use seedbank::{Client, Device, Reserve};

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let rank: i64 = env::args().nth(1).map_or(Ok(0), |rank| rank.parse())?;
    let endpoint = env::var("SEEDBANK_ENDPOINT").unwrap_or_else(|_| "127.0.0.1:50051".to_owned());
    let run = Client::connect(&endpoint).await?.run("exp42")?;
    let dropout = run.ensure_random_seed_generator("dropout", 7).await?;
    let range = dropout.reserve(Reserve::new(1024).key(format!("step0/slot{rank}"))).await?;
    println!("dropout is at offset {}, each time that you run this", range.offset);

    let gpu = Device::new("cuda", rank % 8)?.on_node(format!("node{}", rank / 8))?;
    let lease = run.default_generator(gpu).lease().await?;
    let range = lease.reserve(Reserve::new(50257).alignment(4)).await?;
    println!("the GPU is at offset {}, which moves on since it has no key", range.offset);

    lease.release().await?;
    run.close().await;
    Ok(())
}
