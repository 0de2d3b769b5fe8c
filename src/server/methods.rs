//! What the layers know of each gRPC method, from its path alone.

use std::collections::HashMap;
use std::sync::LazyLock;

use itertools::Itertools;

use super::access::Role::{self, Operator, Reader, Worker};
use crate::base::limits::{
    BATCH_MESSAGE_BYTES, LARGE_MESSAGE_BYTES, MESSAGE_BYTES, PUBLIC_MESSAGE_BYTES,
};

#[derive(Clone, Copy)]
pub struct Method {
    pub name: &'static str,
    /// Its own among those that [`at`](Self::at) gives, and below their [`count`](Self::count).
    pub number: usize,
    /// The least that may call it, or none if it needs no token.
    pub role: Option<Role>,
    /// Whether its first message names a run, which the whole call is about.
    pub is_about_one_run: bool,
    /// Whether each message is a call of its own, and the caller may rest between them.
    pub is_conversation: bool,
    /// Whether its caller is a member of a job, which waits for the others.
    pub is_collective: bool,
    pub message_bytes: usize,
}

const UNKNOWN: Method = on_run(Reader, "unknown").on_no_run();
/// The protos are no secret, and grpcurl needs them to ask for health.
const REFLECTION: &[Method] = &[public("ServerReflectionInfo").conversation()];

const SERVICES: &[(&str, &[Method])] = &[
    (
        "seedbank.v1.GeneratorService",
        &[
            on_run(Worker, "SetRandomSeedGenerator"),
            on_run(Reader, "GetRandomSeedGenerator"),
            on_run(Reader, "ListGenerators"),
            on_run(Reader, "DescribeGenerator"),
            on_run(Operator, "DeleteGenerator"),
            on_run(Worker, "ReserveOffsets"),
            on_run(Worker, "ReserveBatch").up_to(BATCH_MESSAGE_BYTES),
            on_run(Worker, "ReserveStream").conversation().up_to(BATCH_MESSAGE_BYTES),
            on_run(Worker, "RetireKeys"),
            on_run(Worker, "ManualSeed"),
            on_run(Worker, "Seed"),
            on_run(Reader, "InitialSeed"),
            on_run(Worker, "Random"),
            on_run(Reader, "GetState"),
            on_run(Worker, "SetState"),
            on_run(Worker, "RegisterStateIndex"),
            on_run(Reader, "GetStateIndex"),
            on_run(Worker, "SetStateIndex"),
        ],
    ),
    (
        "seedbank.v1.LeaseService",
        &[
            on_run(Worker, "AcquireLease"),
            on_run(Worker, "RenewLease"),
            on_run(Worker, "ReleaseLease"),
        ],
    ),
    (
        "seedbank.v1.DeviceService",
        &[
            on_run(Worker, "DeclareDevices"),
            on_run(Reader, "GetRngStateAll"),
            on_run(Worker, "SetRngStateAll").up_to(LARGE_MESSAGE_BYTES),
            on_run(Worker, "ManualSeedAll"),
            on_run(Worker, "SeedAll"),
        ],
    ),
    (
        "seedbank.v1.SnapshotService",
        &[
            on_run(Worker, "CreateSnapshot"),
            on_run(Reader, "ListSnapshots"),
            on_run(Operator, "DeleteSnapshot"),
            on_run(Operator, "RestoreSnapshot"),
            on_run(Reader, "ExportSnapshot"),
            on_run(Operator, "ImportSnapshot").up_to(LARGE_MESSAGE_BYTES),
        ],
    ),
    (
        "seedbank.v1.CheckpointService",
        &[on_run(Worker, "Checkpoint").collective(), on_run(Worker, "Resume").collective()],
    ),
    (
        "seedbank.v1.AuditService",
        &[
            on_run(Worker, "RecordAudit").up_to(LARGE_MESSAGE_BYTES),
            on_run(Reader, "ListAudit"),
            on_run(Reader, "ListAuditSteps"),
            on_run(Reader, "ListSteps"),
            on_run(Reader, "GetTensorNames"),
            on_run(Reader, "GetHistory"),
            on_run(Worker, "OpenHistory"),
        ],
    ),
    ("seedbank.v1.DerivationService", &[on_run(Reader, "Derive").on_no_run()]),
    ("seedbank.v1.SampleService", &[on_run(Reader, "Sample"), on_run(Worker, "ReserveRandint")]),
    (
        "seedbank.v1.RunService",
        &[
            on_run(Worker, "JoinRun"),
            on_run(Reader, "ListRuns").on_no_run(),
            on_run(Reader, "GetRun"),
            on_run(Reader, "GetRunActivity"),
            on_run(Operator, "DeleteRun"),
            on_run(Reader, "ListDeletedRuns").on_no_run(),
            on_run(Operator, "UndeleteRun"),
            on_run(Operator, "PurgeRun"),
            on_run(Reader, "ListServers").on_no_run(),
        ],
    ),
    (
        "seedbank.v1.BackupService",
        &[
            on_run(Reader, "ExportRun"),
            on_run(Operator, "ImportRun").up_to(LARGE_MESSAGE_BYTES),
            on_run(Operator, "SkipAhead"),
        ],
    ),
    (
        "seedbank.v1.EventService",
        &[on_run(Reader, "ListEventLogs").on_no_run(), on_run(Reader, "ListEvents")],
    ),
    (
        "seedbank.v1.SessionService",
        &[on_run(Worker, "OpenSession"), on_run(Worker, "CloseSession")],
    ),
    ("grpc.health.v1.Health", &[public("Check"), public("Watch")]),
    ("grpc.reflection.v1.ServerReflection", REFLECTION),
    ("grpc.reflection.v1alpha.ServerReflection", REFLECTION),
];

const fn on_run(role: Role, name: &'static str) -> Method {
    let (role, message_bytes) = (Some(role), MESSAGE_BYTES);
    Method {
        name,
        number: 0,
        role,
        is_about_one_run: true,
        is_conversation: false,
        is_collective: false,
        message_bytes,
    }
}

const fn public(name: &'static str) -> Method {
    Method { role: None, ..on_run(Reader, name).on_no_run().up_to(PUBLIC_MESSAGE_BYTES) }
}

static BY_PATH: LazyLock<HashMap<String, Method>> = LazyLock::new(|| {
    let all = SERVICES.iter().flat_map(|(service, own)| own.iter().map(move |it| (service, *it)));
    let entry = |((service, it), number): ((_, Method), _)| {
        (format!("/{service}/{}", it.name), Method { number, ..it })
    };
    all.zip(UNKNOWN.number + 1..).map(entry).collect()
});

impl Method {
    /// Every other path is the one method `unknown`, so that no caller can add a metric's label.
    pub fn at(path: &str) -> &'static Self {
        BY_PATH.get(path).unwrap_or(&UNKNOWN)
    }

    pub fn named(name: &[u8]) -> Option<&'static Self> {
        BY_PATH.values().find(|it| it.name.as_bytes() == name)
    }

    pub fn count() -> usize {
        BY_PATH.len() + 1
    }

    const fn on_no_run(self) -> Self {
        Self { is_about_one_run: false, ..self }
    }

    const fn conversation(self) -> Self {
        Self { is_conversation: true, ..self.on_no_run() }
    }

    const fn collective(self) -> Self {
        Self { is_collective: true, ..self }
    }

    const fn up_to(self, message_bytes: usize) -> Self {
        Self { message_bytes, ..self }
    }
}

pub fn our_services() -> Vec<&'static str> {
    SERVICES
        .iter()
        .map(|&(name, _)| name)
        .filter(|name| name.starts_with("seedbank."))
        .collect_vec()
}

#[cfg(test)]
mod tests {
    use prost::Message;
    use prost_types::FileDescriptorSet;

    use super::*;
    use crate::wire::pb;

    #[test]
    fn the_table_agrees_with_the_protos() {
        let files = FileDescriptorSet::decode(pb::DESCRIPTORS).unwrap().file;
        let messages = files.iter().flat_map(|file| &file.message_type).collect_vec();
        let mut count = 0;
        for service in files.iter().flat_map(|file| &file.service) {
            for rpc in &service.method {
                let method = Method::at(&format!("/seedbank.v1.{}/{}", service.name(), rpc.name()));
                assert_eq!(method.name, rpc.name());
                assert!(method.role.is_some());
                assert_eq!(
                    method.is_conversation,
                    rpc.client_streaming() && rpc.server_streaming()
                );
                let is_input = |name| rpc.input_type() == format!(".seedbank.v1.{name}");
                let input = messages.iter().find(|it| is_input(it.name())).unwrap();
                let names_run = input.field.iter().any(|it| (it.number(), it.name()) == (1, "run"));
                assert_eq!(method.is_about_one_run, names_run && !method.is_conversation);
                let arrives = input.field.iter().any(|it| it.name() == "arrival");
                assert_eq!(method.is_collective, arrives);
                count += 1;
            }
        }
        assert!(count > 40);
    }
}
