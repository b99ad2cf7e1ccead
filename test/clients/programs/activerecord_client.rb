# ActiveRecord. Usage: activerecord_client.rb URL, with an order on each line of input (see client_test.go).
require "active_record"
require "json"

ActiveRecord::Base.establish_connection(ARGV.fetch(0))

class User < ActiveRecord::Base
  has_many :notes, dependent: :destroy
end

class Seat < ActiveRecord::Base; end
class Note < ActiveRecord::Base; end

class Ticket < ActiveRecord::Base
  self.primary_key = :id
end

TICKET = { show: "6f1c2a9e-0b7d-4c55-9a31-5d2e8f40b7c3", starts: Time.new(2030, 5, 17, 21, 30, 0, "+02:00"), section: "Grün", price: 12.5 }.freeze

def tour
  ann = User.create_or_find_by!(name: "ann", credit: 100)
  User.create!(name: "bob", credit: 100).destroy!
  ann.with_lock do
    ann.update!(credit: ann.credit - 30)
    Seat.transaction(requires_new: true) do
      Seat.find(15).update!(holder: "ann")
      raise ActiveRecord::Rollback
    end
    Seat.find(3).update!(holder: "ann")
  end
  Note.insert_all!(Array.new(500) { |i| { user_id: ann.id, body: "note #{i}" } })
  raise "notes are missing" unless ann.notes.find_each(batch_size: 200).count == 500
end

ONE_SEAT = {
  "plain" => ->(holder, id) { Seat.find(id).update!(holder: holder) },
  "locking" => ->(holder, id) { Seat.lock.find(id).update!(holder: holder) },
  "simple" => ->(holder, id) { Seat.connection.unprepared_statement { Seat.where(id: id).update_all(holder: holder) } },
  "nested" => ->(holder, id) { Seat.transaction(requires_new: true) { Seat.find(id).update!(holder: holder) } },
  "typed" => ->(holder, id) { Ticket.where(id: id, **TICKET).update_all(holder: holder) }
}.freeze

def run(way:, holder:, seats:)
  case way
  when "tour" then tour
  when "upsert" then Seat.upsert_all(seats.map { |id| { id: id, holder: holder } })
  else Seat.transaction { seats.each { |id| ONE_SEAT.fetch(way).call(holder, id) } }
  end
end

FIELDS = {
  code: PG::PG_DIAG_SQLSTATE, message: PG::PG_DIAG_MESSAGE_PRIMARY, detail: PG::PG_DIAG_MESSAGE_DETAIL,
  hint: PG::PG_DIAG_MESSAGE_HINT, constraint: PG::PG_DIAG_CONSTRAINT_NAME
}.freeze

$stdout.sync = true
$stdin.each_line do |line|
  reply = {}
  begin
    run(**JSON.parse(line, symbolize_names: true))
  rescue ActiveRecord::StatementInvalid => e
    reply = FIELDS.transform_values { |field| e.cause.result.error_field(field) }
  end
  puts JSON.generate(reply.merge(pid: Seat.connection.select_value("SELECT pg_backend_pid()")))
end
