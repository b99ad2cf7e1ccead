// Package telemetry writes the log and keeps the metrics.
package telemetry

import (
	"io"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
	"golang.org/x/term"
)

const (
	// maxBacklog bounds the bytes of log that wait for a slow reader. Past it, lines are dropped and counted.
	maxBacklog = 4 << 20
	// flushLimit bounds how long Close waits for the reader.
	flushLimit = 2 * time.Second
)

// A Log writes JSON lines, or text to a terminal, without ever making its caller wait for the reader.
type Log struct {
	*zap.Logger
	sink *sink
}

type sink struct {
	dropped atomic.Uint64
	ready   chan struct{}
	done    chan struct{}

	mu      sync.Mutex
	backlog []byte
	closed  bool
}

// NewLog starts a log that writes to w until Close.
func NewLog(w io.Writer) *Log {
	settings := zap.NewProductionEncoderConfig()
	settings.EncodeTime = zapcore.RFC3339NanoTimeEncoder
	settings.EncodeDuration = zapcore.SecondsDurationEncoder
	encoder := zapcore.NewJSONEncoder(settings)
	if file, ok := w.(*os.File); ok && term.IsTerminal(int(file.Fd())) {
		settings.EncodeTime = zapcore.TimeEncoderOfLayout(time.TimeOnly)
		settings.EncodeLevel = zapcore.CapitalLevelEncoder
		encoder = zapcore.NewConsoleEncoder(settings)
	}
	s := &sink{ready: make(chan struct{}, 1), done: make(chan struct{})}
	go s.copyTo(w)
	return &Log{zap.New(zapcore.NewCore(encoder, zapcore.AddSync(s), zap.InfoLevel)), s}
}

func (s *sink) Write(line []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed || len(s.backlog) >= maxBacklog {
		s.dropped.Add(1)
		return len(line), nil
	}
	s.backlog = append(s.backlog, line...)
	select {
	case s.ready <- struct{}{}:
	default:
	}
	return len(line), nil
}

func (s *sink) copyTo(w io.Writer) {
	defer close(s.done)
	for range s.ready {
		s.mu.Lock()
		lines := s.backlog
		s.backlog = nil
		s.mu.Unlock()
		if len(lines) > 0 {
			_, _ = w.Write(lines) // there is nowhere else to say that it failed
		}
	}
}

// Close writes what is left, unless the reader has stalled.
func (l *Log) Close() {
	l.sink.mu.Lock()
	l.sink.closed = true
	close(l.sink.ready)
	l.sink.mu.Unlock()
	select {
	case <-l.sink.done:
	case <-time.After(flushLimit):
	}
}
