//! The fields that all calls on a run have in common.

use prost::Message;

use super::pb;

pub trait Request: Message + Clone + 'static {
    type Reply: Reply;

    const SERVICE: &str;
    const METHOD: &str;
    /// Whether doing it twice could differ from doing it once. Such a request has a `call_id`.
    const IS_CHANGE: bool;

    fn run(&self) -> &str;
    fn incarnation(&self) -> u64;
    fn call_id(&self) -> Option<pb::CallId>;
    /// Fills in the common fields.
    fn address(&mut self, run: &str, incarnation: u64, call_id: Option<pb::CallId>);
}

pub trait Reply: Message + Default + 'static {
    fn incarnation(&self) -> u64;
    fn set_incarnation(&mut self, incarnation: u64);
}

macro_rules! calls {
    ($service:ident: $($request:ident -> $reply:ident $(with $call_id:ident)?;)+) => {$(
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
    DeleteGeneratorRequest -> DeleteGeneratorResponse with call_id;
    ReserveOffsetsRequest -> ReserveOffsetsResponse with call_id;
    ReserveBatchRequest -> ReserveBatchResponse with call_id;
    ReserveStreamRequest -> ReserveStreamResponse with call_id;
    RetireKeysRequest -> RetireKeysResponse with call_id;
    ManualSeedRequest -> ManualSeedResponse with call_id;
    SeedRequest -> SeedResponse with call_id;
    InitialSeedRequest -> InitialSeedResponse;
    RandomRequest -> RandomResponse with call_id;
    GetStateRequest -> GetStateResponse;
    SetStateRequest -> SetStateResponse with call_id;
    RegisterStateIndexRequest -> RegisterStateIndexResponse with call_id;
    GetStateIndexRequest -> GetStateIndexResponse;
    SetStateIndexRequest -> SetStateIndexResponse with call_id;
}

calls! {
    DeviceService:
    DeclareDevicesRequest -> DeclareDevicesResponse with call_id;
    GetRngStateAllRequest -> GetRngStateAllResponse;
    SetRngStateAllRequest -> SetRngStateAllResponse with call_id;
    ManualSeedAllRequest -> ManualSeedAllResponse with call_id;
    SeedAllRequest -> SeedAllResponse with call_id;
}

calls! {
    RunService:
    JoinRunRequest -> JoinRunResponse;
    GetRunRequest -> GetRunResponse;
    DeleteRunRequest -> DeleteRunResponse with call_id;
}

calls! {
    SnapshotService:
    CreateSnapshotRequest -> CreateSnapshotResponse with call_id;
    ListSnapshotsRequest -> ListSnapshotsResponse;
    DeleteSnapshotRequest -> DeleteSnapshotResponse with call_id;
    RestoreSnapshotRequest -> RestoreSnapshotResponse with call_id;
    ExportSnapshotRequest -> ExportSnapshotResponse;
    ImportSnapshotRequest -> ImportSnapshotResponse with call_id;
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
}

calls! {
    SessionService:
    OpenSessionRequest -> OpenSessionResponse;
    CloseSessionRequest -> CloseSessionResponse;
}

const fn without_suffix(text: &'static str, suffix: &str) -> &'static str {
    text.split_at(text.len() - suffix.len()).0
}
