//! `seedbank health`.

use serde_json::json;

use super::output::Report;
use super::remote::Remote;
use crate::base::error::Result;

pub async fn execute(remote: &Remote) -> Result<Report> {
    let address = remote.check_health().await?;
    Ok(Report::new(json!({ "server": address, "status": "SERVING" })))
}
