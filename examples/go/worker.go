// A worker that reserves offsets over plain gRPC, and takes each range once however often the server
// is killed. docs/api.md explains the retries, and how to generate the package that it imports.
//
//	worker ENDPOINT RESERVATIONS
package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"strconv"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	pb "seedbank/v1"
)

const (
	runName  = "exp42"
	patience = time.Minute
)

// retry repeats a call until the server answers it, so the call must be safe to repeat.
func retry(call func(context.Context, ...grpc.CallOption) error) error {
	for deadline := time.Now().Add(patience); ; time.Sleep(50 * time.Millisecond) {
		var trailer metadata.MD
		attempt, cancel := context.WithTimeout(context.Background(), 5*time.Second)
		err := call(attempt, grpc.Trailer(&trailer))
		cancel()

		// Only the server gives a reason. A failure without one is the network's.
		reason, code := "", status.Code(err)
		if values := trailer.Get("seedbank-reason"); len(values) > 0 {
			reason = values[0]
		}
		isPassing := reason == "UNAVAILABLE" || reason == "OVERLOADED" ||
			reason == "" && (code == codes.Unavailable || code == codes.DeadlineExceeded)
		switch {
		case err == nil:
			return nil
		case !isPassing || time.Now().After(deadline):
			return fmt.Errorf("%s: %w", reason, err)
		}
	}
}

func work(endpoint string, reservations uint64) error {
	connection, err := grpc.Dial(endpoint, grpc.WithInsecure())
	if err != nil {
		return err
	}
	defer connection.Close()
	sessions, generators := pb.NewSessionServiceClient(connection), pb.NewGeneratorServiceClient(connection)

	var session *pb.OpenSessionResponse
	err = retry(func(ctx context.Context, options ...grpc.CallOption) (err error) {
		session, err = sessions.OpenSession(ctx, &pb.OpenSessionRequest{Run: runName}, options...)
		return err
	})
	if err != nil {
		return err
	}
	// One attempt is enough, since a session that is left open expires.
	defer sessions.CloseSession(context.Background(), &pb.CloseSessionRequest{Run: runName, Session: session.Session})

	for sequence := uint64(1); sequence <= reservations; sequence++ {
		// Every attempt sends this same request, and its call id makes it take effect once.
		request := &pb.ReserveOffsetsRequest{
			Run:         runName,
			Incarnation: session.Incarnation,
			Generator:   &pb.GeneratorId{Kind: &pb.GeneratorId_Name{Name: "dropout"}},
			Count:       1024,
			CallId:      &pb.CallId{Session: session.Session, Sequence: sequence},
		}
		var reply *pb.ReserveOffsetsResponse
		err = retry(func(ctx context.Context, options ...grpc.CallOption) (err error) {
			reply, err = generators.ReserveOffsets(ctx, request, options...)
			return err
		})
		if err != nil {
			return err
		}
		fmt.Println(reply.Reservation.GetSeed(), reply.Reservation.GetOffset())
	}
	return nil
}

func main() {
	log.SetFlags(0)
	if len(os.Args) != 3 {
		log.Fatal("usage: worker ENDPOINT RESERVATIONS")
	}
	reservations, err := strconv.ParseUint(os.Args[2], 10, 64)
	if err == nil {
		err = work(os.Args[1], reservations)
	}
	if err != nil {
		log.Fatal(err)
	}
}
