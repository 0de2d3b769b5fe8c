//! `etcd_puts URL CLIENTS SECONDS` prints how many plain puts a second etcd takes from that many
//! clients, each with a connection and a key of its own.

use std::error::Error;
use std::time::{Duration, Instant};

use etcd_client::Client;
use futures_util::future::try_join_all;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [url, clients, seconds] = &arguments[..] else {
        return Err("give URL CLIENTS SECONDS".into());
    };
    let length = Duration::try_from_secs_f64(seconds.parse()?)?;
    let connect = async |_| {
        let mut client = Client::connect([url], None).await?;
        client.status().await.map(|_| client)
    };
    let clients = try_join_all((0..clients.parse::<u32>()?).map(connect)).await?;

    let started = Instant::now();
    let put = |(index, mut client): (usize, Client)| async move {
        let mut count = 0_u64;
        while started.elapsed() < length {
            client.put(format!("/puts/{index}"), count.to_string(), None).await?;
            count += 1;
        }
        Ok::<_, etcd_client::Error>(count)
    };
    let counts = try_join_all(clients.into_iter().enumerate().map(put)).await?;
    println!("{}", counts.iter().sum::<u64>() as f64 / started.elapsed().as_secs_f64());
    Ok(())
}
