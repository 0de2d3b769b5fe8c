//! The fields that all calls on a run have in common.

use prost::Message;

use super::{generator_id, pb};
use crate::base::text::abridge;
use crate::model::DeviceSet;

pub trait Request: Message + Clone + 'static {
    type Reply: Reply;

    const SERVICE: &str;
    const METHOD: &str;
    /// Whether doing it twice could differ from doing it once. Such a request has a `call_id`.
    const IS_CHANGE: bool;

    fn run(&self) -> &str;
    fn incarnation(&self) -> u64;
    fn call_id(&self) -> Option<pb::CallId>;
    /// What the call rewinds or discards, if it is of that kind.
    fn subject(&self) -> Option<String>;
    /// Fills in the common fields.
    fn address(&mut self, run: &str, incarnation: u64, call_id: Option<pb::CallId>);
}

pub trait Reply: Message + Default + 'static {
    fn incarnation(&self) -> u64;
    fn set_incarnation(&mut self, incarnation: u64);
}

/// A field that says what a call acts on. One that is invalid fails the call, and is never logged.
trait Subject {
    fn describe(&self) -> String;
}

impl Subject for String {
    fn describe(&self) -> String {
        abridge(self).into_owned()
    }
}

impl Subject for Option<pb::GeneratorId> {
    fn describe(&self) -> String {
        generator_id(self.clone()).map(|id| id.to_string()).unwrap_or_default()
    }
}

impl Subject for Option<pb::DeviceSet> {
    fn describe(&self) -> String {
        let set = DeviceSet::try_from(self.clone().unwrap_or_default());
        set.map(|set| set.to_string()).unwrap_or_default()
    }
}

macro_rules! calls {
    ($service:ident: $($request:ident -> $reply:ident $(with $call_id:ident)? $(, about $($subject:ident)+)?;)+) => {$(
        impl Request for pb::$request {
            type Reply = pb::$reply;

            const SERVICE: &str = concat!("seedbank.v1.", stringify!($service));
            const METHOD: &str = without_suffix(stringify!($request), "Request");
            const IS_CHANGE: bool = !stringify!($($call_id)?).is_empty();

            fn run(&self) -> &str {
                &self.run
            }

            fn incarnation(&self) -> u64 {
                self.incarnation
            }

            fn call_id(&self) -> Option<pb::CallId> {
                None$(.or(self.$call_id))?
            }

            fn subject(&self) -> Option<String> {
                None$(.or(Some([$(self.$subject.describe()),+].join(" ").trim().to_owned())))?
            }

            fn address(&mut self, run: &str, incarnation: u64, _call_id: Option<pb::CallId>) {
                run.clone_into(&mut self.run);
                self.incarnation = incarnation;
                $(self.$call_id = _call_id;)?
            }
        }

        impl Reply for pb::$reply {
            fn incarnation(&self) -> u64 {
                self.incarnation
            }

            fn set_incarnation(&mut self, incarnation: u64) {
                self.incarnation = incarnation;
            }
        }
    )+};
}

calls! {
    GeneratorService:
    SetRandomSeedGeneratorRequest -> SetRandomSeedGeneratorResponse with call_id;
    GetRandomSeedGeneratorRequest -> GetRandomSeedGeneratorResponse;
    ListGeneratorsRequest -> ListGeneratorsResponse;
    DescribeGeneratorRequest -> DescribeGeneratorResponse;
    DeleteGeneratorRequest -> DeleteGeneratorResponse with call_id, about generator;
    ReserveOffsetsRequest -> ReserveOffsetsResponse with call_id;
    ReserveBatchRequest -> ReserveBatchResponse with call_id;
    ReserveStreamRequest -> ReserveStreamResponse with call_id;
    RetireKeysRequest -> RetireKeysResponse with call_id;
    ManualSeedRequest -> ManualSeedResponse with call_id, about generator;
    SeedRequest -> SeedResponse with call_id, about generator;
    InitialSeedRequest -> InitialSeedResponse;
    RandomRequest -> RandomResponse with call_id;
    GetStateRequest -> GetStateResponse;
    SetStateRequest -> SetStateResponse with call_id, about generator;
    RegisterStateIndexRequest -> RegisterStateIndexResponse with call_id, about generator;
    GetStateIndexRequest -> GetStateIndexResponse;
    SetStateIndexRequest -> SetStateIndexResponse with call_id;
}

calls! {
    LeaseService:
    AcquireLeaseRequest -> AcquireLeaseResponse with call_id;
    RenewLeaseRequest -> RenewLeaseResponse;
    ReleaseLeaseRequest -> ReleaseLeaseResponse;
}

calls! {
    DeviceService:
    DeclareDevicesRequest -> DeclareDevicesResponse with call_id;
    GetRngStateAllRequest -> GetRngStateAllResponse;
    SetRngStateAllRequest -> SetRngStateAllResponse with call_id, about devices;
    ManualSeedAllRequest -> ManualSeedAllResponse with call_id, about devices;
    SeedAllRequest -> SeedAllResponse with call_id, about devices;
}

calls! {
    RunService:
    JoinRunRequest -> JoinRunResponse;
    GetRunRequest -> GetRunResponse;
    GetRunActivityRequest -> GetRunActivityResponse;
    DeleteRunRequest -> DeleteRunResponse with call_id, about run;
    UndeleteRunRequest -> UndeleteRunResponse with call_id, about run;
    PurgeRunRequest -> PurgeRunResponse with call_id, about run;
}

calls! {
    BackupService:
    ExportRunRequest -> ExportRunResponse;
    ImportRunRequest -> ImportRunResponse with call_id;
    SkipAheadRequest -> SkipAheadResponse with call_id, about run;
}

calls! {
    EventService:
    ListEventsRequest -> ListEventsResponse;
}

calls! {
    SnapshotService:
    CreateSnapshotRequest -> CreateSnapshotResponse with call_id;
    ListSnapshotsRequest -> ListSnapshotsResponse;
    DeleteSnapshotRequest -> DeleteSnapshotResponse with call_id, about label;
    RestoreSnapshotRequest -> RestoreSnapshotResponse with call_id, about source_run label;
    ExportSnapshotRequest -> ExportSnapshotResponse;
    ImportSnapshotRequest -> ImportSnapshotResponse with call_id, about run;
}

calls! {
    SampleService:
    ReserveRandintRequest -> ReserveRandintResponse with call_id;
}

calls! {
    CheckpointService:
    CheckpointRequest -> CheckpointResponse;
    ResumeRequest -> ResumeResponse;
}

calls! {
    AuditService:
    RecordAuditRequest -> RecordAuditResponse;
    ListAuditRequest -> ListAuditResponse;
    ListAuditStepsRequest -> ListAuditStepsResponse;
    ListStepsRequest -> ListStepsResponse;
    GetTensorNamesRequest -> GetTensorNamesResponse;
    GetHistoryRequest -> GetHistoryResponse;
    OpenHistoryRequest -> OpenHistoryResponse;
}

calls! {
    SessionService:
    OpenSessionRequest -> OpenSessionResponse;
    CloseSessionRequest -> CloseSessionResponse;
}

const fn without_suffix(text: &'static str, suffix: &str) -> &'static str {
    text.split_at(text.len() - suffix.len()).0
}
