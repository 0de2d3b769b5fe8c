//! Downloading a whole run.

use std::sync::Arc;

use bytes::Bytes;
use tokio::time::timeout;
use tonic::Streaming;

use super::Run;
use super::connection::Connection;
use super::server_channel::ServerChannel;
use crate::base::error::Result;
use crate::base::limits::LARGE_MESSAGE_BYTES;
use crate::wire::pb::{self, backup_service_client::BackupServiceClient};

/// The pieces of one run. It may take longer than a call's timeout, which holds for each piece.
pub struct Export {
    connection: Arc<Connection>,
    server: Arc<ServerChannel>,
    messages: Streaming<pb::ExportRunResponse>,
}

impl Run {
    pub(crate) async fn export_pieces(&self) -> Result<Export> {
        let connection = &self.caller.connection;
        let open = async |server: Arc<ServerChannel>| {
            let request = pb::ExportRunRequest { run: self.name().to_owned(), incarnation: 0 };
            let mut client = BackupServiceClient::new(server.channel())
                .max_decoding_message_size(LARGE_MESSAGE_BYTES);
            let messages = client.export_run(server.request(request)).await?.into_inner();
            Ok(Export { connection: connection.clone(), server, messages })
        };
        connection.retry(connection.deadline(), open).await
    }
}

impl Export {
    pub async fn next(&mut self) -> Result<Option<Bytes>> {
        let message = timeout(self.connection.timeout, self.messages.message()).await;
        let message = message.map_err(|_| self.connection.no_answer("no next piece"))?;
        Ok(message.map_err(|status| self.server.interpret(&status))?.map(|it| it.piece))
    }
}
