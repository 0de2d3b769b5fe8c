//! `seedbank health`.

use futures_util::future::join_all;
use itertools::Itertools;
use serde_json::{Value, json};

use super::output::Report;
use super::remote::Remote;
use crate::base::error::Result;

#[derive(clap::Args)]
pub struct Args {
    /// Also try the servers that have joined the cluster. Asking for them takes a reader's token
    #[arg(long)]
    cluster: bool,
}

pub async fn execute(args: Args, remote: &Remote) -> Result<Report> {
    let address = remote.check_health(remote.endpoint()).await?;
    let mut fields = json!({ "server": address, "status": "SERVING" });
    let joined =
        if args.cluster { remote.client().await?.list_servers().await? } else { Vec::new() };
    let given = remote.endpoint().split(',').map(str::trim).filter(|it| !it.is_empty());
    let all = given.chain(joined.iter().map(String::as_str)).unique().collect_vec();
    if args.cluster || all.len() > 1 {
        let probe = async |server| match remote.check_health(server).await {
            Ok(_) => json!({ "server": server, "status": "SERVING", "cause": null }),
            Err(cause) => json!({ "server": server, "status": "DOWN", "cause": cause.to_string() }),
        };
        fields["servers"] = Value::from(join_all(all.into_iter().map(probe)).await);
    }
    Ok(Report::new(fields))
}
