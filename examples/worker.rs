//! One rank of a training job. Start a server, then `cargo run --example worker -- RANK`.

use std::env;
use std::error::Error;

use seedbank::{Client, Device, Reserve};

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let rank: i64 = env::args().nth(1).map_or(Ok(0), |rank| rank.parse())?;
    let endpoint = env::var("SEEDBANK_ENDPOINT").unwrap_or_else(|_| "127.0.0.1:50051".to_owned());
    let run = Client::connect(&endpoint).await?.run("exp42")?;

    let gpu = Device::new("cuda", rank % 8)?.on_node(format!("node{}", rank / 8))?;
    let gpu = run.default_generator(gpu);
    let dropout = run.ensure_random_seed_generator("dropout", 7).await?;

    for step in 0..3 {
        // Run this again: the GPU's offsets move on, and the keyed ones come back the same.
        let own = gpu.reserve(Reserve::new(50257).alignment(4)).await?;
        let shared =
            dropout.reserve(Reserve::new(1024).key(format!("step{step}/slot{rank}"))).await?;
        println!("step {step}: GPU at offset {}, dropout at offset {}", own.offset, shared.offset);
    }
    run.close().await;
    Ok(())
}
