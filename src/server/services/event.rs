//! `EventService`.

use tonic::{Request, Response};

use super::Service;
use crate::bank::machine::{Page, PageRequest, RunTransaction};
use crate::server::calls::Answer;
use crate::wire::pb::event_service_server::EventService;
use crate::wire::pb::*;

#[tonic::async_trait]
impl EventService for Service {
    async fn list_event_logs(
        &self,
        request: Request<ListEventLogsRequest>,
    ) -> Answer<ListEventLogsResponse> {
        let (call, ListEventLogsRequest { page_size: size, page_token: token }) =
            self.calls.accept(request);
        let page = PageRequest { size, token };
        let list = call.list(move |bank, who| bank.list_event_logs(&page, |it| who.may_reach(it)));
        let Page { items: logs, next_token } = list.await?;
        Ok(Response::new(ListEventLogsResponse { logs, next_page_token: next_token }))
    }

    async fn list_events(&self, request: Request<ListEventsRequest>) -> Answer<ListEventsResponse> {
        let command = |run: &mut RunTransaction, request: ListEventsRequest| {
            Ok(ListEventsResponse { incarnation: 0, events: run.list_events(request.after)? })
        };
        self.calls.quick(request, command).await
    }
}
