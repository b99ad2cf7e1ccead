# Does what "rails db:migrate" does, on the database in DATABASE_URL.
require "active_record"

ActiveRecord::Base.establish_connection(ENV.fetch("DATABASE_URL"))
ActiveRecord::Migrator.migrations_paths = [File.join(__dir__, "db")]
ActiveRecord::Tasks::DatabaseTasks.migrate
