//! `GeneratorService`.

use tonic::{Request, Response, Streaming};

use super::{Service, conversation, reservations};
use crate::bank::machine::{Page, PageRequest, RunTransaction};
use crate::model::GeneratorId;
use crate::server::calls::Answer;
use crate::server::committer::Pace;
use crate::wire::pb::generator_service_server::GeneratorService;
use crate::wire::pb::*;
use crate::wire::{generator_id, required};

#[tonic::async_trait]
impl GeneratorService for Service {
    async fn set_random_seed_generator(
        &self,
        request: Request<SetRandomSeedGeneratorRequest>,
    ) -> Answer<SetRandomSeedGeneratorResponse> {
        let command = |run: &mut RunTransaction, request: SetRandomSeedGeneratorRequest| {
            run.create_named(request.name, required(request.seed, "seed")?, request.exist_ok)?;
            Ok(SetRandomSeedGeneratorResponse::default())
        };
        self.calls.unary(request, command).await
    }

    async fn get_random_seed_generator(
        &self,
        request: Request<GetRandomSeedGeneratorRequest>,
    ) -> Answer<GetRandomSeedGeneratorResponse> {
        let command = |run: &mut RunTransaction, request: GetRandomSeedGeneratorRequest| {
            let info = run.describe(&GeneratorId::named(request.name)?)?;
            let (seed, offset) = (Some(info.seed), Some(info.offset));
            Ok(GetRandomSeedGeneratorResponse { seed, offset, ..Default::default() })
        };
        self.calls.quick(request, command).await
    }

    async fn list_generators(
        &self,
        request: Request<ListGeneratorsRequest>,
    ) -> Answer<ListGeneratorsResponse> {
        let command = |run: &mut RunTransaction, request: ListGeneratorsRequest| {
            let (size, token) = (request.page_size, request.page_token);
            let Page { items, next_token } = run.list_generators(&PageRequest { size, token })?;
            let generators = items.into_iter().map(Into::into).collect();
            Ok(ListGeneratorsResponse { generators, next_page_token: next_token, incarnation: 0 })
        };
        // A page is short, and `top` asks for one of every run.
        self.calls.quick(request, command).await
    }

    async fn describe_generator(
        &self,
        request: Request<DescribeGeneratorRequest>,
    ) -> Answer<DescribeGeneratorResponse> {
        let command = |run: &mut RunTransaction, request: DescribeGeneratorRequest| {
            let info = run.describe(&generator_id(request.generator)?)?;
            Ok(DescribeGeneratorResponse { info: Some(info.into()), ..Default::default() })
        };
        self.calls.quick(request, command).await
    }

    async fn delete_generator(
        &self,
        request: Request<DeleteGeneratorRequest>,
    ) -> Answer<DeleteGeneratorResponse> {
        let command = |run: &mut RunTransaction, request: DeleteGeneratorRequest| {
            run.delete_generator(&generator_id(request.generator)?)?;
            Ok(DeleteGeneratorResponse::default())
        };
        self.calls.unary(request, command).await
    }

    async fn reserve_offsets(
        &self,
        request: Request<ReserveOffsetsRequest>,
    ) -> Answer<ReserveOffsetsResponse> {
        let (call, request) = self.calls.accept(request);
        let seed_bits = request.seed_bits;
        let reply = call.command(Pace::Quick, request, reservations::one).await?;
        self.metrics.reservations.inc();
        Ok(Response::new(reservations::with_seeds(reply, seed_bits).await?))
    }

    async fn reserve_batch(
        &self,
        request: Request<ReserveBatchRequest>,
    ) -> Answer<ReserveBatchResponse> {
        let (call, request) = self.calls.accept(request);
        let pace = Pace::of_length(request.requests.len());
        let reply = call.command(pace, request, reservations::batch).await?;
        self.metrics.reservations.inc_by(reply.reservations.len() as u64);
        Ok(Response::new(reply))
    }

    type ReserveStreamStream = conversation::Replies;

    async fn reserve_stream(
        &self,
        request: Request<Streaming<ReserveStreamRequest>>,
    ) -> Answer<Self::ReserveStreamStream> {
        let (call, messages) = self.calls.accept(request);
        Ok(Response::new(conversation::start(self, call, messages)))
    }

    async fn retire_keys(&self, request: Request<RetireKeysRequest>) -> Answer<RetireKeysResponse> {
        let command = |run: &mut RunTransaction, request: RetireKeysRequest| {
            let retired = run.retire_keys(&generator_id(request.generator)?, &request.prefix)?;
            Ok(RetireKeysResponse { retired: Some(retired), ..Default::default() })
        };
        self.calls.unary(request, command).await
    }

    async fn manual_seed(&self, request: Request<ManualSeedRequest>) -> Answer<ManualSeedResponse> {
        let command = |run: &mut RunTransaction, request: ManualSeedRequest| {
            run.manual_seed(&generator_id(request.generator)?, required(request.seed, "seed")?)?;
            Ok(ManualSeedResponse::default())
        };
        self.calls.unary(request, command).await
    }

    async fn seed(&self, request: Request<SeedRequest>) -> Answer<SeedResponse> {
        let command = |run: &mut RunTransaction, request: SeedRequest| {
            let seed = run.seed(&generator_id(request.generator)?)?;
            Ok(SeedResponse { seed: Some(seed), ..Default::default() })
        };
        self.calls.quick(request, command).await
    }

    async fn initial_seed(
        &self,
        request: Request<InitialSeedRequest>,
    ) -> Answer<InitialSeedResponse> {
        let command = |run: &mut RunTransaction, request: InitialSeedRequest| {
            let info = run.describe(&generator_id(request.generator)?)?;
            Ok(InitialSeedResponse { seed: Some(info.seed), ..Default::default() })
        };
        self.calls.quick(request, command).await
    }

    async fn random(&self, request: Request<RandomRequest>) -> Answer<RandomResponse> {
        let command = |run: &mut RunTransaction, request: RandomRequest| {
            let values =
                run.random(&generator_id(request.generator)?, request.count.unwrap_or(1))?;
            Ok(RandomResponse { values, ..Default::default() })
        };
        let (call, request) = self.calls.accept(request);
        let pace = Pace::of_length(request.count.unwrap_or(1) as usize);
        Ok(Response::new(call.command(pace, request, command).await?))
    }

    async fn get_state(&self, request: Request<GetStateRequest>) -> Answer<GetStateResponse> {
        let command = |run: &mut RunTransaction, request: GetStateRequest| {
            let state = run.get_state(&generator_id(request.generator)?)?;
            let cpu_engine = Some((&state.cpu_engine()).into());
            let state = Some(GeneratorState { cpu_engine, ..(&state).into() });
            Ok(GetStateResponse { state, ..Default::default() })
        };
        self.calls.quick(request, command).await
    }

    async fn set_state(&self, request: Request<SetStateRequest>) -> Answer<SetStateResponse> {
        let command = |run: &mut RunTransaction, request: SetStateRequest| {
            let state = required(request.state, "state")?.try_into()?;
            run.set_state(&generator_id(request.generator)?, &state)?;
            Ok(SetStateResponse::default())
        };
        self.calls.unary(request, command).await
    }

    async fn register_state_index(
        &self,
        request: Request<RegisterStateIndexRequest>,
    ) -> Answer<RegisterStateIndexResponse> {
        let command = |run: &mut RunTransaction, request: RegisterStateIndexRequest| {
            let state = request.state.map(TryInto::try_into).transpose()?;
            let index = run.register_state_index(&generator_id(request.generator)?, state)?;
            Ok(RegisterStateIndexResponse { state_index: Some(index), ..Default::default() })
        };
        self.calls.unary(request, command).await
    }

    async fn get_state_index(
        &self,
        request: Request<GetStateIndexRequest>,
    ) -> Answer<GetStateIndexResponse> {
        let command = |run: &mut RunTransaction, request: GetStateIndexRequest| {
            let info = run.describe(&generator_id(request.generator)?)?;
            Ok(GetStateIndexResponse { state_index: Some(info.state_index), ..Default::default() })
        };
        self.calls.quick(request, command).await
    }

    async fn set_state_index(
        &self,
        request: Request<SetStateIndexRequest>,
    ) -> Answer<SetStateIndexResponse> {
        let command = |run: &mut RunTransaction, request: SetStateIndexRequest| {
            let index = required(request.state_index, "state index")?;
            run.set_state_index(&generator_id(request.generator)?, index)?;
            Ok(SetStateIndexResponse::default())
        };
        self.calls.unary(request, command).await
    }
}
